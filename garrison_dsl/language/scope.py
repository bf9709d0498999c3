"""What names mean, and what to say about a name that means nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from garrison_dsl.errors import Error, Span, error
from garrison_dsl.ir.arrays import Array
from garrison_dsl.ir.expr import Expr
from garrison_dsl.ir.formats import Format
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.types import BUILTIN_TYPES, ElementType
from garrison_dsl.language import tree
from garrison_dsl.language.element_types import INTEGER_WIDTHS_FIX
from garrison_dsl.language.library_files import library_homes
from garrison_dsl.language.report import BROKEN, Broken, closest

ParameterValue = ElementType | Expr


@dataclass(frozen=True, eq=False)
class Template:
    """A format as it is defined, and the instances made of it so far, by their arguments."""

    syntax: tree.Format
    scope: FileScope
    instances: dict[tuple[ParameterValue | None, ...], Format] = field(default_factory=dict)


@dataclass(frozen=True)
class AppliedFormat:
    """A format with a value, or None for the default, for each parameter."""

    template: Template
    arguments: tuple[ParameterValue | None, ...]


@dataclass(frozen=True)
class Unusable:
    """A name that is taken but stands for no value or type, such as a kernel's or a struct's."""

    what: str
    fix: str


Meaning = ElementType | Template | AppliedFormat | Expr | Array | Tensor | Unusable | Broken

_OTHER_SPELLINGS = {
    **dict.fromkeys(("bf16", "bfloat", "bfp16"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp8", "f8", "float8", "e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2", "fp8_e5m2"), "float8_e5m2"),
    **dict.fromkeys(("e8m0", "ue8m0", "float8_e8m0"), "float8_e8m0fnu"),
    **dict.fromkeys(("fp4", "f4", "float4", "e2m1", "float4_e2m1", "float4_e2m1fn_x2"), "float4_e2m1fn"),
    **{"int": "int32", "uint": "uint32", "long": "int64", "byte": "uint8", "bool": "uint1"},
    **{name.replace("uint", "u").replace("int", "i"): name for name in BUILTIN_TYPES if "int" in name},
    **{name: name for name in BUILTIN_TYPES},
}


@dataclass(frozen=True)
class FileScope:
    """A file's names as seen from one place in it. Later definitions share `defined` but are not `visible`."""

    defined: Mapping[str, tuple[int, Meaning]]  # with the position of each among the file's items
    visible: int
    imports: tuple[Mapping[str, Meaning] | None, ...]  # the latest first; None for one that failed

    def find(self, name: str) -> Meaning | None:
        if name in self.defined and self.defined[name][0] < self.visible:
            return self.defined[name][1]
        for exports in self.imports:
            if exports and name in exports:
                return exports[name]
        return BUILTIN_TYPES.get(name)

    def names(self) -> list[str]:
        return [*BUILTIN_TYPES, *(name for exports in self.imports for name in exports or ()), *self.defined]


class Scope:
    """The names of one format or kernel, in front of those of its file."""

    def __init__(self, file: FileScope) -> None:
        self.file = file
        self.local: dict[str, Meaning] = {}
        self._places: dict[str, Span] = {}

    def define(self, name: tree.Name, meaning: Meaning) -> None:
        if name.text in self.local:
            self.local[name.text] = BROKEN  # a later use might mean either
            raise defined_twice(name, self._places[name.text])
        self.local[name.text] = meaning
        self._places[name.text] = name.span

    def find(self, name: str) -> Meaning | None:
        return self.local[name] if name in self.local else self.file.find(name)

    def lookup(self, name: tree.Name, also: Iterable[str] = ()) -> Meaning:
        """`also` are further words that a misspelt name may have been meant as."""
        meaning = self.find(name.text)
        if isinstance(meaning, Broken) or (meaning is None and None in self.file.imports):
            raise Error()
        if meaning is None:
            raise error(*self._unknown(name.text, also), name.span)
        if isinstance(meaning, Unusable):
            raise error(f"'{name.text}' is {meaning.what}", meaning.fix, name.span)
        return meaning

    def _unknown(self, name: str, also: Iterable[str]) -> tuple[str, str]:
        unknown = f"unknown name '{name}'"
        if name in self.file.defined:
            return f"'{name}' is used before it is defined", "move its definition above this use"
        if spelling := _OTHER_SPELLINGS.get(name.lower()):
            return f"{unknown}: types are spelt as in torch, in full and in lower case", f"write '{spelling}'"
        if re.fullmatch(r"u?int\d+", name):
            return f"{unknown}: no integer type has that width", INTEGER_WIDTHS_FIX
        homes = library_homes()
        if name in homes:
            return f"{unknown}: it is in {homes[name]}, which is not imported", f"add 'use {homes[name]}' above"
        match = closest(name, [*homes, *self.file.names(), *also, *self.local])
        if match is None:
            return unknown, "define it before this use"
        if match in homes and self.find(match) is None:
            return unknown, f"did you mean '{match}'? It needs 'use {homes[match]}'"
        return unknown, f"did you mean '{match}'?"


def defined_twice(name: tree.Name, first: Span) -> Error:
    message = f"'{name.text}' is already defined, at line {first.line}, column {first.column}"
    return error(message, "rename one of the two", name.span)
