import re

import pytest
from support.command import ROOT, printed, refusal

from garrison_dsl.language import library


def cells(text, tensor):
    """The label of each drawn run of bits of one tensor."""
    lines = text.split(f"\n\n{tensor}: ")[1].split("\n\n")[0].splitlines()[1:]
    ranges = [each for line in lines if line.startswith("  bits") for each in line.split()[1:]]
    labels = [each for line in lines if "|" in line for each in re.findall(r"[^|\s]+", line)]
    return dict(zip(ranges, labels, strict=True))


def test_the_docs_hold_the_current_table():
    assert f"\n\n{printed('formats', '--markdown')}\n" in (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")


def test_every_entry_is_listed_and_shown():
    listing = printed("formats")
    for entry in library():
        assert f"\n  {entry.name} " in listing
        shown = printed("formats", entry.qualified_name)
        assert entry.source in shown
        assert ("bits per element" in shown) == entry.instantiable


def test_mxfp4():
    shown = printed("formats", "mxfp4")
    assert "4.25 bits per element" in shown
    assert "\nq: uint8[64, 128]\n" in shown and "\ns: float8_e8m0fnu[64, 8]\n" in shown
    assert cells(shown, "q").items() >= {"3-0": "[0,0]", "7-4": "[0,1]"}.items()
    assert cells(shown, "s")["15-8"] == "[0,32]"


def test_awq_interleaves_its_rows():
    drawn = cells(printed("formats", "awq"), "qweight")
    assert [drawn[f"{bit + 3}-{bit}"] for bit in range(0, 32, 4)] == [f"[{n},0]" for n in (0, 2, 4, 6, 1, 3, 5, 7)]


def test_a_code_that_straddles_words_along_the_first_axis():
    drawn = cells(printed("formats", "gptq(3)"), "qweight")
    assert (drawn["31-30"], drawn["34-32"]) == ("[0,10]", "[1,0]")


def test_a_struct():
    drawn = cells(printed("formats", "q4_0"), "blocks")
    assert (drawn["15-0"], drawn["19-16"], drawn["23-20"]) == ("d[0,0]", "q[0,0]", "q[0,16]")


def test_a_format_from_a_spec_with_padding(tmp_path):
    (tmp_path / "own.gq").write_text("format sparse[k] { q: uint3[k, 0]; decode q }")
    shown = printed("formats", "sparse", "--spec", tmp_path / "own.gq")
    assert "8 bits per element" in shown
    assert cells(shown, "q").items() >= {"2-0": "[0]", "7-3": "-", "10-8": "[1]"}.items()


@pytest.mark.parametrize(
    ("name", "message"),
    [("mxpf4", "did you mean 'mxfp4'?"), ("std.bnb.mxfp4", "is in std.mx"), ("gptq(", "<format>:1:")],
)
def test_wrong_names(name, message):
    assert message in refusal("formats", name)


def test_a_format_that_has_no_meaning_at_a_large_size(tmp_path):
    (spec := tmp_path / "f.gq").write_text("format f[n, k] { q: int8[n, k]; s: int8[k // (1024 // K)]; decode q }")
    assert "the divisor of '//' is 0" in refusal("formats", "f", "--spec", str(spec))
