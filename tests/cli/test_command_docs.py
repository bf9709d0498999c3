"""The commands in the docs print what the docs show. The tests of export and tuning run those pages."""

import pytest
from support.command import ROOT
from support.manual import assert_prints, commands

PAGES = ("README.md", "docs/command.md", "docs/lowering.md", "docs/tutorial.md")


@pytest.mark.parametrize(
    ("command", "shown"), [pytest.param(*each, id=f"{page}:{each[0]}") for page in PAGES for each in commands(page)]
)
def test_an_example(command, shown, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert_prints(command, shown)
