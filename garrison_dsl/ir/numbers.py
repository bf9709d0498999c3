"""Evaluating expressions of constants at compile time, and rounding single numbers."""

from __future__ import annotations

import bisect
import math
import struct
from collections.abc import Callable, Collection, Iterable, Mapping

from garrison_dsl.ir.expr import INTEGER_OPS, Bitcast, Expr, Int, Lookup, Op, Real, Round, walk
from garrison_dsl.ir.types import FLOAT32, ElementType, FloatType, IntType, TableType

_COMPUTED = {Int, Real, Op, Round, Bitcast}


def to_float32(value: float) -> float:
    try:
        return struct.unpack("<f", struct.pack("<f", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


def float_bits(value: float) -> int:
    return struct.unpack("<I", struct.pack("<f", to_float32(value)))[0]


def exponent(value: float) -> int:
    value = to_float32(value)
    if not math.isfinite(value):
        return 128
    return max(math.frexp(value)[1] - 1, -127) if value else -127


_REAL_OPS: dict[str, Callable[..., float]] = {
    "/": lambda a, b: a / b,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "exp": math.exp,
    "exp2": math.exp2,
    "log": math.log,
    "sqrt": math.sqrt,
    "tanh": math.tanh,
    "erf": math.erf,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "exponent": exponent,
}


def nearest_code(element: ElementType, value: float) -> int:
    """The code of the value nearest to a finite number: ties to the even code, saturating."""
    if isinstance(element, IntType):
        return min(max(round(value), element.lowest), element.largest) % (1 << element.bits)
    if isinstance(element, TableType):
        return min(range(len(element.entries)), key=lambda code: abs(element.entries[code] - value))
    size = abs(value) if element.signed else value
    above = min(bisect.bisect_left(range(element.largest_code), size, key=element.value), element.largest_code)
    code = min({max(above - 1, 0), above}, key=lambda each: (abs(element.value(each) - size), each % 2))
    negative = element.signed and math.copysign(1, value) < 0 and (code or element.special != "fnuz")
    return code | (1 << element.bits - 1 if negative else 0)


def rounded(element: ElementType, value: float) -> float:
    return element.value(nearest_code(element, value))


def holds_exactly(element: ElementType, values: Iterable[float]) -> bool:
    return all(rounded(element, value) == value for value in values)


def contains_type(outer: ElementType, inner: ElementType) -> bool:
    """Whether every finite value of `inner` is a value of `outer`."""
    if inner.bits > 8:
        return inner == outer or (outer == FLOAT32 and inner.bits == 16)
    return holds_exactly(outer, filter(math.isfinite, map(inner.value, range(1 << inner.bits))))


def unit_roundoff(element: FloatType) -> float:
    return 2.0 ** -(element.man + 1)


def evaluate(expr: Expr, known: Mapping[Expr, float], in_float32: bool = False) -> float:
    """The value, given its leaves. Anything that is not a finite number on the way makes it NaN."""
    values = dict(known)

    def visit(inner: Expr) -> float:
        if inner not in values:
            value = apply(inner, [visit(child) for child in inner.children])
            values[inner] = to_float32(value) if in_float32 and not inner.integer else value
        return values[inner]

    try:
        return visit(expr) if all(map(math.isfinite, known.values())) else math.nan
    except (ArithmeticError, ValueError, IndexError):
        return math.nan


def is_constant(expr: Expr) -> bool:
    return expr.kinds <= _COMPUTED


def is_function_of(expr: Expr, parts: Collection[Expr], with_lookups: bool = False) -> bool:
    """Whether `evaluate` needs only the values of these parts."""
    kinds = _COMPUTED | {Lookup} if with_lookups else _COMPUTED
    return all(each in parts or type(each) in kinds for each in walk(expr, stop=parts.__contains__))


def apply(expr: Expr, args: list[float]) -> float:
    """One node's value, given its children's. It raises if that is not a finite number."""
    match expr:
        case Int(value) | Real(value):
            result = value
        case Round(element):
            result = rounded(element, args[0])
        case Bitcast(element):
            result = element.value(int(args[0]) % (1 << element.bits))
        case Lookup(listing):
            result = listing.values[int(args[0])]
        case Op(name):
            result = (_REAL_OPS.get(name) or INTEGER_OPS[name])(*args)
        case _:
            raise AssertionError(f"no value was given for {expr}")
    if not math.isfinite(result):
        raise ArithmeticError
    return int(result) if expr.integer else result
