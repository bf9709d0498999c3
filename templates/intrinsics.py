"""Garrison's TIR operations. Each is printed as `T.gq.NAME`, and lowers to the function `gq_NAME` of a device header.

An operation that takes memory is given a buffer's element, so that the TIR shows which tile or fragment it touches and
a buffer of the wrong scope or type is refused while the template is traced.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from garrison_dsl.plan.operands import FP4_UNPACKED
from garrison_dsl.templates.compat import PrimExpr, T, tirx, tvm

PREFIX = "gq."


@dataclass(frozen=True)
class Ref:
    """An operand that is passed by reference: a pointer to registers, or a 32-bit address in shared memory."""

    scope: Literal["local", "shared"]
    dtype: str | None = None  # None stands for any
    unit: int = 1  # the bytes in which an address counts


LOCAL, SHARED = Ref("local"), Ref("shared")
VALUE = None  # an operand that is passed as it is


@dataclass(frozen=True)
class Intrinsic:
    name: str
    operands: tuple[Ref | None, ...]
    result: str

    def __call__(self, *args: Any) -> Any:
        """Returns the result, or adds a statement if there is none."""
        for arg, ref in zip(args, self.operands, strict=True):
            if ref and not _fits(arg, ref):
                given = f"{arg.buffer.scope()} {arg.dtype}" if isinstance(arg, tirx.BufferLoad) else "a value"
                raise TypeError(f"{self.name} takes a {ref.scope} buffer of {ref.dtype or 'any type'}, not {given}")
        call = tirx.call_intrin(self.result, _op(self.name, tirx.CallEffectKind.Opaque), *map(_as_operand, args))
        return T.evaluate(call) if self.result == "void" else call

    def takes(self, *args: Any) -> bool:
        return all(_fits(arg, ref) for arg, ref in zip(args, self.operands, strict=True) if ref)


INTRINSICS: dict[str, Intrinsic] = {}


def intrinsic(name: str, *operands: Ref | None, result: str = "void") -> Intrinsic:
    INTRINSICS[name] = Intrinsic(name, operands, result)
    return INTRINSICS[name]


def function(name: str, dtype: str, *args: Any) -> PrimExpr:
    """An operation on values that has no side effect, such as a step of a recipe or a conversion."""
    return tirx.call_intrin(dtype, _op(name, tirx.CallEffectKind.ReadState), *args)


def tir_dtype(name: str) -> Any:
    return getattr(T, name) if name == FP4_UNPACKED else T.dtype(name)


def _fits(arg: Any, ref: Ref) -> bool:
    if not isinstance(arg, tirx.BufferLoad) or not arg.buffer.scope().startswith(ref.scope):
        return False
    # A variable's dtype is compared, because a buffer spells the unpacked FP4 type differently from T.
    return ref.dtype is None or arg.dtype == tirx.Var("", tir_dtype(ref.dtype)).dtype


def _as_operand(arg: Any) -> Any:
    if isinstance(arg, bool):
        return int(arg)
    return T.cast(arg, "int32") if getattr(arg, "dtype", "") == "bool" else arg


@cache
def _op(name: str, effect: Any) -> Any:
    tvm.ir.register_op_attr(PREFIX + name, "TCallEffectKind", effect)
    tvm.ir.register_op_attr(PREFIX + name, "TScriptPrinterName", PREFIX + name)
    return tvm.ir.Op.get(PREFIX + name)


# Every backend has these. A tensor is indexed in units of the access.
st_global = {bits: intrinsic(f"st_global_b{bits}", VALUE, VALUE, VALUE) for bits in (8, 16, 32, 64)}
red_or_b8 = intrinsic("red_or_b8", VALUE, VALUE, VALUE)
red_max_u32 = intrinsic("red_max_u32", VALUE, VALUE, VALUE)
tally = intrinsic("tally", VALUE, VALUE, VALUE)
# The GPUs have these too.
sync_block = intrinsic("sync_block")
subwarp_max = intrinsic("subwarp_max", VALUE, VALUE, result="float32")
subwarp_sum = intrinsic("subwarp_sum", VALUE, VALUE, result="float32")
# Only CUDA has these.
griddepcontrol_wait = intrinsic("griddepcontrol_wait")
griddepcontrol_launch_dependents = intrinsic("griddepcontrol_launch_dependents")
st_global_vector = {words: intrinsic(f"st_global_v{words}", VALUE, VALUE, *[VALUE] * words) for words in (2, 4)}
