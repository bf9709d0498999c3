"""Reading and parsing: specs as people save them, and the slips that they make."""

import codecs
import subprocess
import sys
from pathlib import Path

import pytest

from garrison_dsl.errors import Error
from garrison_dsl.language import load_module, loads_module, parse, read_source, show_tree

ROOT = Path(__file__).parents[2]
SPEC = """# Gewichte für die Schicht — 权重
use std.mx
kernel f(x: float16[M, K], w: mxfp4[N, K]) -> y: float16[M, N] {
\ty[m, n] = sum[k](x[m, k] * w[n, k])
}"""


def diagnostics(text):
    with pytest.raises(Error) as raised:
        loads_module(text, "a.gq")
    return raised.value.diagnostics


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_spec_means_the_same_however_it_is_saved(tmp_path, encoding, newline):
    path = tmp_path / "my spec.gq"
    path.write_bytes(SPEC.replace("\n", newline).encode(encoding))
    assert read_source(path) == SPEC
    assert load_module(path).kernels == loads_module(SPEC).kernels


def test_text_may_keep_its_mark_and_its_carriage_returns():
    assert parse("\ufeff" + SPEC.replace("\n", "\r\n")) == parse(SPEC)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"use std.mx\n# caf\xe9\n", "2:6: error: byte 0xE9 is not valid UTF-8"),
        (codecs.BOM_UTF16_LE + b"u\0s", "not valid UTF-16"),
        (b"#" * (256 * 1024 + 1), "larger than 256 KiB"),
    ],
    ids=["latin-1", "cut-off", "large"],
)
def test_unreadable_content(tmp_path, content, words):
    (tmp_path / "a.gq").write_bytes(content)
    with pytest.raises(Error, match=words):
        read_source(tmp_path / "a.gq")


def test_unreadable_paths(tmp_path):
    for path, words in ((tmp_path, "is a directory"), (tmp_path / "a.gq", "there is no file"), ("a\0", "cannot read")):
        with pytest.raises(Error, match=words):
            read_source(path)


def test_the_printed_tree_shows_grouping():
    text = "format f(b=4,t)[n,k]{q:uint(b)[k,n]in int32 along 0<K+1;decode-q*2+1<3.50}"
    assert show_tree(parse(text)) == (
        "format f(b = 4, t)[n, k] {\n  q: uint(b)[k, n] in int32 along 0 < (K + 1)\n  decode ((-q * 2) + 1) < 3.5\n}"
    )


@pytest.mark.parametrize("path", sorted((ROOT / "garrison_dsl/std").glob("*.gq")), ids=lambda path: path.name)
def test_the_printed_tree_parses_back(path):
    tree = parse(read_source(path) + SPEC + 'use "a b.gq"')
    assert parse(show_tree(tree)) == tree


@pytest.mark.parametrize(
    ("text", "marked", "words"),
    [
        ("use “a.gq”", "“", "curly quote"),
        ("use 'a.gq'", "'", "double quotes"),
        ('use "a.gq', '"', "never closed"),
        ("type t = table(−1, 1)", "−", "Unicode minus"),
        ("type\u00a0t = int4", "\u00a0", "NO-BREAK SPACE"),
        ("type größe = int4", "ö", "not ASCII"),
        ("// a comment\ntype t = int4", "//", "not a comment"),
        ("type t = int4 // small", "//", "not a comment"),
        ("format f[n] { q: int4[n]; decode q // the value\n}", "//", "not a comment"),
        ("format f[n] { q: int4[n]; decode q // it's that\n}", "//", "not a comment"),
        ("format f[n] { q: int4[n]; decode q // value\n}", "value", "a comment starts with #"),
        ("/* a */", "/", "does not start a comment"),
        ("type t = bf16", "bf16", "'bfloat16'"),
        ("type t = fp16", "fp16", "'float16'"),
        ("type t = uint9", "uint9", "1 to 8, 16 or 32 bits"),
        ("type t = Float16", "Float16", "lower case"),
        ("type t = mxfp4", "mxfp4", "add 'use std.mx'"),
        ("type in = int4", "in", "reserved word"),
        ("format f[n] { type: int4[n] }", "type", "reserved word"),
        ("format f[n] { decode: int4[n] }", "decode", "reserved word"),
        ("kernel f(on: int4[N]) -> y: int4[N] {}", "on", "reserved word"),
        ("kernal f(x: int4[N])", "kernal", "did you mean 'kernel'"),
        ("format f[n] { q: int4[n]; decod q }", "decod", "did you mean 'decode'"),
        ("format f[n] { q: int4[n]; decode q", "{", "never closed"),
        ("format f[n] { q: int4[n; decode q }", ";", "',' or ']'"),
        ("format f[n] { q: int4[n]; decode q ** 2 }", "*", "'**' is not an operator"),
        ("format f[n] { q: int4[n]; decode q >> 2 }", ">", "extract("),
        ("format f[n] { q: int4[n]; decode q & 2 }", "&", "extract("),
        ("format f[n] { q: int4[n]; decode q * .5 }", ".", "digits on both sides"),
        ("format f[n] { q: int4[n]; decode q * 0x10 }", "0", "plain decimal"),
        ("type t = table(0, 1,)", ")", "remove the comma"),
        ("type t = table(0, 1e999)", "1e999", "too large"),
        ("type t = std.mx.mxfp4", ".", "does not qualify"),
        ("type t =", "", "ends too early"),
    ],
)
def test_a_slip_is_named(text, marked, words):
    [diagnostic] = diagnostics(text)
    span = diagnostic.span
    assert span.line_text[span.column - 1 :][: span.length] == marked
    assert words in f"{diagnostic.message} {diagnostic.fix}"


def test_syntax_errors_in_different_definitions_are_reported_together():
    found = diagnostics("format a[n] { q: ] }\ntype fine = int4\nformat b[n] {\n  q: int4[n]\nkernel 3\n")
    assert [(each.span.line, each.span.column) for each in found] == [(1, 18), (3, 13)]


def test_the_front_end_loads_no_back_end():
    code = "import sys, garrison_dsl.language as l; l.library(); print({'torch', 'tilelang'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"
