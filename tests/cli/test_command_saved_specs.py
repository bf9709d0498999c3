"""Specs as editors and terminals save them."""

import pytest
from support.command import LINEAR, printed, refusal

TEXT = LINEAR.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), id="crlf-and-mark"),
        pytest.param(TEXT.encode("utf-16"), id="utf-16"),
        pytest.param(("# Größe ≤ 4\n" + TEXT.replace("  ", "\t").rstrip()).encode(), id="tabs-and-no-final-newline"),
    ],
)
def test_it_lowers_the_same(data, tmp_path):
    path = tmp_path / "my layer, v=2.gq"
    path.write_bytes(data)
    words = ("lower", "--target", "sm90", "--after", "select", "--dims", "M=4")
    assert printed(*words, path) == printed(*words, LINEAR)


def test_colour_codes_are_named(tmp_path):
    (tmp_path / "copied.gq").write_text(f"\x1b[32m{TEXT}\x1b[0m")
    assert "copied.gq:1:1: error: a terminal's colour code starts here" in refusal("check", tmp_path / "copied.gq")
