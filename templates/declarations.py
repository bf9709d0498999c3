"""Named buffers and values, for code that TileLang does not trace. In a macro, an assignment gives the name."""

from __future__ import annotations

from typing import Any

from garrison_dsl.templates.compat import Buffer, IRBuilder, PrimExpr, T, build, tirx
from garrison_dsl.templates.intrinsics import tir_dtype

Index = Any  # an int32 of the program, or a Python int where it is known while tracing


def named(name: str, value: Any) -> Any:
    return IRBuilder.name(name, value)


def local(name: str, shape: tuple[int, ...], dtype: str) -> Buffer:
    """An array in a thread's registers. It lives from here to the end of the enclosing branch or loop."""
    return named(name, build.alloc_buffer(shape, tir_dtype(dtype), scope="local"))


def variable(name: str, initial: Index, dtype: str = "int32") -> Buffer:
    """A value that can be assigned to, as `variable[0]`."""
    buffer = named(name, build.alloc_buffer((1,), dtype, scope="local.var"))
    build.buffer_store(buffer, initial, 0)
    return buffer


def let(name: str, value: Any) -> Any:
    """The value as it is now. A constant, or a value that has a name already, is returned as it is."""
    if not isinstance(value, PrimExpr) or isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm):
        return value
    return named(name, build.bind(value))


def divide(count: Index, divisor: Index) -> Index:
    """A count is never negative, so no code is spent on rounding down: this is one shift, or C's own division."""
    return count // divisor if _is_power_of_two(divisor) else T.truncdiv(count, divisor)


def modulo(count: Index, divisor: Index) -> Index:
    return count % divisor if _is_power_of_two(divisor) else T.truncmod(count, divisor)


def _is_power_of_two(value: Index) -> bool:
    return isinstance(value, int | tirx.IntImm) and int(value).bit_count() == 1


@T.macro
def clear(array: Buffer) -> None:
    for i in T.unroll(array.shape[0]):
        array[i] = T.cast(0, array.dtype)
