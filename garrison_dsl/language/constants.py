"""The values of constant expressions that involve reals."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable

from garrison_dsl.ir.expr import INTEGER_OPS, Bitcast, Expr, Int, Op, Real, Round, walk
from garrison_dsl.ir.types import IntType


def to_float32(value: float) -> float:
    try:
        return struct.unpack("<f", struct.pack("<f", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


def _exponent(value: float) -> int:
    value = to_float32(value)
    if not math.isfinite(value):
        return 128
    return max(math.frexp(value)[1] - 1, -127) if value else -127


_FUNCTIONS: dict[str, Callable[..., float]] = {
    **INTEGER_OPS,
    **{name: getattr(math, name) for name in ("floor", "ceil", "exp", "exp2", "log", "sqrt", "tanh", "erf")},
    "/": operator.truediv,
    "round": round,
    "exponent": _exponent,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def real_value(root: Expr) -> float | None:
    """The value in float64 of an expression of literals; None if it is anything else, or undefined."""
    values: dict[Expr, float] = {}
    for expr in walk(root):
        match expr:
            case Int(value) | Real(value):
                values[expr] = value
            case Bitcast(element, Int(code)):
                values[expr] = element.value(code % (1 << element.bits))
            case Op(name, args):
                try:
                    result = _FUNCTIONS[name](*(values[arg] for arg in args))
                except (ArithmeticError, ValueError):
                    return None
                values[expr] = result if expr.integer else float(result)
            case _:
                return None
    return float(values[root])


def fold_literal(expr: Expr) -> Expr:
    """Folds what `op` leaves but is exact in every precision, such as `-0.5` and `exponent(6.0)`."""
    match expr:
        case Op("neg", (Real(value),)):
            return Real(-value)
        case Op("exponent", (Int(value) | Real(value),)):
            return Int(_exponent(value))
        case Round(IntType() as element, Int(value)):
            return Int(min(max(value, element.lowest), element.largest))
        case Bitcast(IntType() as element, Int(code)):
            return Int(element.value(code % (1 << element.bits)))
    return expr
