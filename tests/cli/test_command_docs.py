"""The commands in the docs print what the docs show. `...` stands for any text."""

import re
import shlex

import pytest
from support.command import ROOT, printed

EXAMPLES = [
    pytest.param(command, shown, id=f"{page}:{command}")
    for page in ("command.md", "lowering.md")
    for command, shown in re.findall(
        r"```console\n\$ garrison ([^\n]*)\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL
    )
]


@pytest.mark.parametrize(("command", "shown"), EXAMPLES)
def test_an_example(command, shown, monkeypatch):
    monkeypatch.chdir(ROOT)
    # The last digits of measured errors depend on the CPU's vector width.
    shown = re.sub(r"errors: .*", "errors: ...", shown)
    pieces = re.split(r"(?m)^ *\.\.\.\n|\.\.\.", shown)
    output = printed(*shlex.split(command))
    assert re.match(".*?".join(map(re.escape, pieces)), output, re.DOTALL), output
