"""What the range of a scale's type lets a recipe do with it."""

from __future__ import annotations

import math

from garrison_dsl.ir.expr import Expr, product, walk
from garrison_dsl.ir.lowered import Slot
from garrison_dsl.ir.numbers import is_function_of, nearest_code
from garrison_dsl.ir.types import FLOAT32, FloatType, IntType
from garrison_dsl.passes.select.cores import Joined, finite, tabulate
from garrison_dsl.plan.results import Form


def gap_left_out(gap: int, form: Form, carrier: FloatType) -> int:
    """The power of two to leave for the epilogue, so that the scale can make up the rest of the gap."""
    if gap <= 0:
        return 0
    values = _few_values(product(*form.scales)) if form.scales else [1.0]
    guess = 10 if carrier.exp == FLOAT32.exp else 2  # packing checks it against the actual scales
    top = math.frexp(values[-1])[1] if values and values[-1] <= 2**10 else guess
    return max(0, top + gap - carrier.bias - 1)


def _few_values(expr: Expr) -> list[float] | None:
    """The positive values of a function of one small field."""
    slots = [each for each in walk(expr) if isinstance(each, Slot)]
    if len(slots) != 1 or slots[0].type.bits > 8 or not is_function_of(expr, slots):
        return None
    return [value for value in finite(tabulate(expr, Joined((slots[0],)))) if value > 0]


def code_window(expr: Expr, lift: int, carrier: FloatType) -> tuple[int, int] | None:
    """A base and a shift such that the carrier's codes `base + (byte << shift)` cover a small float's values."""
    values = _few_values(expr)
    if not values or any(
        isinstance(each, Slot) and isinstance(each.type, IntType) and each.type.signed for each in walk(expr)
    ):
        return None
    mantissa = max(_odd_part(value).bit_length() - 1 for value in values)
    if mantissa > min(3, carrier.man) or math.log2(values[-1] / values[0]) > 256 >> mantissa:
        return None
    shift = carrier.man - mantissa
    top = nearest_code(carrier, values[-1] * 2.0**lift) >> shift
    return max(top - 255, 0) << shift, shift


def _odd_part(value: float) -> int:
    numerator = float(value).as_integer_ratio()[0]
    return numerator // (numerator & -numerator)
