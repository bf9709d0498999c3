"""Imports run one way, and the package loads nothing heavy until it is needed."""

import re
import subprocess
import sys

from support.command import ROOT

LAYERS = [
    {"errors"},
    {"ir", "layout"},
    {"hardware"},
    {"plan"},
    {"templates"},
    {"passes", "language"},
    {"tensors", "toolchain"},
    {"reference", "emulation"},
    {"runtime"},
    {"bench", "export", "selftest"},
    {"cli", "spec"},
    {"nn"},
    {"checkpoints", "hf"},
]


def imports_of(part):
    package = ROOT / "garrison_dsl"
    files = [*(package / part).rglob("*.py"), *package.glob(f"{part}.py")]
    assert files
    return {
        name
        for file in files
        for name in re.findall(r"(?:from|import) garrison_dsl(?:\.| import )(\w+)", file.read_text())
    }


def test_no_part_imports_one_above_it():
    allowed = set()
    for layer in LAYERS:
        allowed |= layer
        assert {part: imports_of(part) - allowed for part in layer} == {part: set() for part in layer}


def test_the_docs_list_every_part_in_that_order():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Folders")[2].partition("\n## ")[0]
    assert [set(re.findall(r"`(\w+)`", cell)) for cell in re.findall(r"(?m)^\| (`.*?) \|", table)] == LAYERS[::-1]
    parts = {path.stem for path in (ROOT / "garrison_dsl").iterdir() if not path.name.startswith(("_", "."))}
    assert parts - {"py", "std"} == set().union(*LAYERS)


def test_the_reference_shares_no_code_with_the_passes():
    assert not (imports_of("reference") | imports_of("tensors")) & {"passes", "templates", "toolchain"}


def test_loading_a_spec_needs_neither_torch_nor_tilelang():
    code = (
        "import sys, garrison_dsl as gq; gq.load('examples/linear.gq'); print({'torch', 'tilelang'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"
