"""A loaded `.gq` file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from garrison_dsl.errors import Error, error
from garrison_dsl.hardware.targets import target_named
from garrison_dsl.ir import kernels
from garrison_dsl.language import Module, loads_module
from garrison_dsl.language.bundles import bundle, load_bundle
from garrison_dsl.language.library_files import library_modules
from garrison_dsl.language.module import library_module
from garrison_dsl.language.source import read_source

if TYPE_CHECKING:
    from garrison_dsl.runtime.formats import Format
    from garrison_dsl.runtime.kernel import Kernel

# People know these formats by the names of their tables.
_TABLE_FORMATS = {
    f"{module}{name}": f"std.bnb.bnb4({name})" for name in ("nf4", "bnb_fp4") for module in ("", "std.bnb.")
}


class Spec:
    """The formats and kernels of one file. Made by `load` or `loads`."""

    def __init__(self, module: Module, files: tuple[str, ...] = ()) -> None:
        self._module, self._files = module, files
        self._kernels: dict[tuple[str, str | None], Kernel] = {}

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(self._module.kernels)

    def format(self, text: str) -> Format:
        """A format in the file's scope, or else in the library: "gptq(4, group = 64)", "std.mx.mxfp4"."""
        from garrison_dsl.runtime.formats import Format

        _expect_text("a format", text, 'write it as in a spec, such as "std.mx.mxfp4"')
        try:
            format = self._module.format(text)
        except Error:
            scope = self._module.scope
            imports = (*scope.imports, *(library_module(name).exports for name in library_modules()))
            format = replace(self._module, scope=replace(scope, imports=imports)).format(_TABLE_FORMATS.get(text, text))
        return Format(format, self._files)

    def kernel(self, name: str | None = None, *, emulate: str | None = None) -> Kernel:
        """The name is optional where there is one kernel. `emulate` runs a GPU target's source on the CPU."""
        from garrison_dsl.runtime.kernel import Kernel

        if name is not None:
            _expect_text("a kernel's name", name, f"name one of: {', '.join(self.kernels)}")
        if emulate:
            _expect_text("emulate", emulate, 'name a target, such as "sm90"')
        ir = choose_kernel(self._module, name)
        if (ir.name, emulate) not in self._kernels:
            self._kernels[ir.name, emulate] = Kernel(ir, target_named(emulate) if emulate else None)
        return self._kernels[ir.name, emulate]


def choose_kernel(module: Module, name: str | None) -> kernels.Kernel:
    found = module.kernels
    if name in found or (name is None and len(found) == 1):
        return found[name or next(iter(found))]
    if not found:
        raise error("the spec defines no kernel", "add one: kernel NAME(ARGUMENTS) -> OUTPUT { ... }")
    problem = f"the spec has {len(found)} kernels" if name is None else f"the spec has no kernel '{name}'"
    raise error(problem, f"name one of: {', '.join(found)}")


def load(path: str | os.PathLike[str]) -> Spec:
    if not isinstance(path, str | bytes | os.PathLike):
        raise error(
            f"load takes a path, not {type(path).__name__}", "give the path of a .gq file, or its text to loads"
        )
    return _spec(read_source(os.fsdecode(path)), os.fsdecode(path))


def loads(text: str) -> Spec:
    _expect_text("a spec's text", text, "decode it first, or give its file's path to load")
    return _spec(text, "<string>")


def _expect_text(what: str, value: object, fix: str) -> None:
    if not isinstance(value, str):
        raise error(f"{what} must be a str, not {type(value).__name__}", fix)


def from_files(files: Sequence[str]) -> Spec:
    """The spec whose texts a format carries."""
    return Spec(load_bundle(files), tuple(files))


def _spec(text: str, file: str) -> Spec:
    return Spec(loads_module(text, file), bundle(text, file))
