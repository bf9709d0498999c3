"""The code and the generated table in the README and the docs are true."""

import re

import pytest
from support.command import ROOT

import garrison_dsl as gq
from garrison_dsl.selftest.table import markdown


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/tutorial.md"])
def test_the_python_runs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    scope = {}
    exec("\n".join(blocks(page, "python")), scope)
    assert scope["y"].isfinite().all() and scope["y"].any()


def test_the_tutorial_shows_the_example_file():
    (shown,) = blocks("docs/tutorial.md", "gq")
    assert shown in (ROOT / "examples/table3.gq").read_text()


def test_the_table_of_targets_is_current():
    assert markdown() in (ROOT / "docs/targets.md").read_text()


def test_every_public_name_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in gq.__all__ if not re.search(rf"`(gq\.)?{name}\b", page)] == []


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    prose = {page: re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL) for page in pages}
    links = [page.parent / link for page, text in prose.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    assert links and [link for link in links if not link.exists()] == []
