"""A loaded `.gq` file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import target_named
from garrison_dsl.ir import kernels
from garrison_dsl.language import Module, load_module, loads_module

if TYPE_CHECKING:
    from garrison_dsl.runtime.formats import Format
    from garrison_dsl.runtime.kernel import Kernel


class Spec:
    """The formats and kernels of one file. Made by `load` or `loads`."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._kernels: dict[tuple[str, str | None], Kernel] = {}

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(self._module.kernels)

    def format(self, text: str) -> Format:
        """A format in the file's scope, such as "gptq(4, group = 64)", or in the library, such as "std.mx.mxfp4"."""
        from garrison_dsl.runtime.formats import Format

        _expect_text("a format", text, 'write it as in a spec, such as "std.mx.mxfp4"')
        return Format(self._module.format(text))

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
    return Spec(load_module(os.fsdecode(path)))


def loads(text: str) -> Spec:
    _expect_text("a spec's text", text, "decode it first, or give its file's path to load")
    return Spec(loads_module(text))


def _expect_text(what: str, value: object, fix: str) -> None:
    if not isinstance(value, str):
        raise error(f"{what} must be a str, not {type(value).__name__}", fix)
