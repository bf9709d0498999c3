"""All that depends on TileLang's version or on its internals. Garrison is tested with 0.1.12 and 0.1.16.

The templates import TileLang and its TVM from here, because `tvm` can be found only once TileLang has been imported.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import tilelang
from tilelang import tvm
from tilelang.language.eager import builder as eager
from tilelang.utils import side_effect
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build
from tvm.tirx import Buffer, BufferLoad, PrimExpr

if TYPE_CHECKING:
    _Macro = TypeVar("_Macro", bound=Callable[..., Any])

    class _Language:
        """A macro is called as the function that it was written as, so a type checker can follow the templates."""

        def macro(self, function: _Macro) -> _Macro: ...

        def inline(self, method: _Macro) -> _Macro: ...

        def __getattr__(self, name: str) -> Any: ...

    T = _Language()
else:
    import tilelang.language as T

__all__ = [
    "Buffer",
    "BufferLoad",
    "IRBuilder",
    "PrimExpr",
    "T",
    "build",
    "generate",
    "has_side_effect",
    "tirx",
    "tracing",
    "tvm",
]

_UNNAMED = ("", "_", "_tmp", "v")
_OPTIONS = {"tl.disable_shared_memory_reuse": True}  # the templates place their barriers for buffers that lie apart
# The rest of TileLang's pipeline serves tile operations, which the templates do not use, or does harm here. Simplify
# inlines named values, so that one division is done again at each use, and reasons about floats as reals.
# PlanAndUpdateBufferAllocationLocation moves an array into the loop that uses it, though wgmma reads it a trip later.
# ConfigIndexBitwidth widens every index whose range it cannot see, though Garrison has picked int64 where it is needed.
_PASSES = {
    *("BindTarget", "MaterializeKernelLaunch", "LowerAccessPtr"),
    *("LowerOpaqueBlock", "FlattenBuffer", "AnnotateEntryFunc", "LowerHopperIntrin", "AnnotateDeviceRegions"),
    *("SplitHostDevice", "AnnotateReadOnlyParams", "MergeSharedMemoryAllocations", "MakePackedAPI"),
    *("LowerDeviceKernelLaunch", "Filter", "LowerIntrin"),
}


class _Builder(eager.Builder):
    """Traces as TileLang 0.1.16 does under both versions, except that a value keeps the first name that it gets."""

    def bind(self, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = value.name if isinstance(value, tirx.Var | tirx.Buffer) else ""
        bound = super().bind(name, value, *args, **kwargs)
        if earlier not in _UNNAMED:
            IRBuilder.name(earlier, value)
        return bound

    def get_parent_locals(self) -> dict[str, Any]:
        """The traced function's variables lie one frame further up than TileLang expects, because of `bind`."""
        return sys._getframe(3).f_locals

    def rval(self, name: str | None, value: Any) -> Any:
        """0.1.12 would refuse a name that is used again for a Python value, after its first scope has ended."""
        return self.unwrap_value(value)

    def ctx_for(self, it: Any) -> Any:
        """0.1.12 cannot unroll a loop over a tuple or a list while it traces. A loop of one trip would be clutter."""
        if isinstance(it, build.frame.ForFrame) and [_constant(each.extent) for each in it.doms] == [1]:
            it = [_constant(it.doms[0].min, otherwise=it.doms[0].min)]
        yield from it if isinstance(it, tuple | list) else super().ctx_for(it)


def _constant(value: PrimExpr, otherwise: Any = None) -> Any:
    return value.value if isinstance(value, tirx.IntImm) else otherwise


@contextmanager
def tracing(name: str) -> Generator[Any]:
    """Macros that are called inside add to one function, which `get()` returns afterwards."""
    builder, level = _Builder(), eager.logger.level
    eager.logger.setLevel(logging.ERROR)  # 0.1.12 warns when an unrolled Python loop binds a name again
    try:
        with builder.prim_func(name):
            yield builder
    finally:
        eager.logger.setLevel(level)


@tvm.instrument.pass_instrument
class _NeededPasses:
    def should_run(self, module: Any, info: Any) -> bool:
        return info.name.rpartition(".")[2] in _PASSES


def generate(function: tirx.PrimFunc, target: str | dict[str, str]) -> tuple[str, tirx.PrimFunc]:
    """TileLang's source text for a function, and the device function that it stands for."""
    with tvm.target.Target(target) as kind, tvm.transform.PassContext(config=_OPTIONS, instruments=[_NeededPasses()]):
        artifact = tilelang.lower(function, target=kind)
    (kernel,) = artifact.device_mod.functions.values()
    return artifact.kernel_source, kernel


def has_side_effect(value: tirx.PrimExpr) -> bool:
    return side_effect(value) > tirx.CallEffectKind.ReadState.value
