"""Reading and running the examples in the docs."""

import re
import shlex

from support.command import ROOT, printed


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """Each command in the page's console blocks, with the output that is shown for it."""
    pattern = r"(?m)^\$ garrison (.*)\n((?:(?!\$ ).*\n)*)"
    return [found for block in blocks(page, "console") for found in re.findall(pattern, block)]


def assert_prints(command, shown):
    """`...` stands for any text."""
    # The last digits of measured errors depend on the CPU's vector width.
    shown = re.sub(r"errors: .*", "errors: ...", shown)
    pieces = re.split(r"(?m)^ *\.\.\.\n|\.\.\.", shown)
    output = printed(*shlex.split(command))
    assert re.match(".*?".join(map(re.escape, pieces)), output, re.DOTALL), output


def run_python(page):
    """The page's blocks, as one program. Gives its variables."""
    scope = {}
    exec("\n".join(blocks(page, "python")), scope)
    return scope
