"""List the library's formats, or show one: its source, its size, its tensors and where its bits lie."""

from __future__ import annotations

import argparse
import itertools
import math
import re

from garrison_dsl.cli.drawing import draw
from garrison_dsl.errors import error
from garrison_dsl.ir.expr import constant
from garrison_dsl.ir.formats import Format
from garrison_dsl.ir.storage import Storage
from garrison_dsl.ir.text import brackets, show_format
from garrison_dsl.language import LibraryEntry, Module, check_format_at, library, load_module, loads_module
from garrison_dsl.language.report import choose_from

_SAMPLE, _LARGE = (64, 256), (4096, 4096)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("name", metavar="NAME", nargs="?", help='such as q4_k, std.mx.mxfp4 or "gptq(3, group = 64)"')
    choice.add_argument("--markdown", action="store_true", help="print the list as a Markdown table")
    parser.add_argument("--spec", metavar="SPEC", help="look for NAME in this .gq file, not in the library")


def run(arguments: argparse.Namespace) -> int:
    if arguments.spec is not None:
        if arguments.name is None:
            raise error("--spec needs the name of a format", "add one; `garrison check SPEC` lists them")
        format = load_module(arguments.spec).format(arguments.name)
        lines = [show_format(format), "", *_storage(format)]
    elif arguments.name is not None:
        lines = _from_library(arguments.name)
    else:
        lines = _markdown() if arguments.markdown else _listing()
    print(*lines, sep="\n")
    return 0


def _whole_library() -> Module:
    return loads_module("\n".join(dict.fromkeys(f"use {entry.module}" for entry in library())))


def _listing() -> list[str]:
    lines = []
    for module, entries in itertools.groupby(library(), lambda entry: entry.module):
        lines += [f"use {module}", *(f"  {entry.name:16}{entry.summary}" for entry in entries), ""]
    return [*lines, "`garrison formats NAME` shows one."]


def _markdown() -> list[str]:
    scope = _whole_library()
    lines = ["| `use` | Format | Bits | Tensors | Encodes | What it is |", "| --- | --- | --- | --- | --- | --- |"]
    for entry in library():
        format = scope.format(entry.qualified_name) if entry.instantiable else None
        bits = _bits_per_element(format) if format else ""
        tensors = " ".join(f"`{member.name}`" for member in format.members) if format else ""
        encodes = "yes" if entry.has_encode else "no" if entry.is_format else ""
        lines.append(f"| `{entry.module}` | `{entry.signature}` | {bits} | {tensors} | {encodes} | {entry.summary} |")
    return lines


def _from_library(text: str) -> list[str]:
    entry, applied = _entry_for(text), "(" in text
    lines = [f"# {entry.qualified_name}: {entry.summary}", entry.source]
    if not entry.is_format:
        return [*lines, "", "This is an element type: give it to a format or a field."]
    if not (entry.instantiable or applied):
        return [*lines, "", f'To see its tensors, give its arguments: garrison formats "{entry.name}(...)"']
    format = _whole_library().format(text)
    if applied or entry.source.startswith("type"):
        lines += ["", "# with its arguments filled in:", show_format(format)]
    return [*lines, "", *_storage(format)]


def _entry_for(text: str) -> LibraryEntry:
    name = re.split(r"[(\[]", text)[0].strip().rpartition(".")[2]
    entries = {entry.name: entry for entry in library()}
    if name not in entries:
        raise error(f"the library has no format '{name}'", choose_from(name, entries))
    return entries[name]


def _storage(format: Format) -> list[str]:
    shape = _shape(format, _SAMPLE)
    check_format_at(format, shape)
    lines = [
        f"{_bits_per_element(format)} bits per element at {list(_shape(format, _LARGE))}",
        "",
        f"Its tensors at {list(shape)}. A cell names the first element [{','.join(format.indices)}] that reads it.",
    ]
    for name, stored in Storage(format, shape).tensors.items():
        lines += ["", f"{name}: {stored.word}{brackets(stored.shape)}"]
        lines += [f"  {line}" for line in draw(format, stored.member, shape)]
    return lines


def _bits_per_element(format: Format) -> str:
    shape = _shape(format, _LARGE)
    check_format_at(format, shape)
    tensors = Storage(format, shape).tensors.values()
    bits = sum(stored.word.bits * math.prod(map(constant, stored.shape)) for stored in tensors)
    return f"{round(bits / math.prod(shape), 3):g}"


def _shape(format: Format, matrix: tuple[int, int]) -> tuple[int, ...]:
    return (2, 2, *matrix)[-len(format.indices) :]
