"""Folding literals as they are read."""

from __future__ import annotations

from garrison_dsl.ir.expr import Bitcast, Expr, Int, Op, Real, Round
from garrison_dsl.ir.numbers import exponent
from garrison_dsl.ir.types import IntType


def fold_literal(expr: Expr) -> Expr:
    """Folds what `op` leaves but is exact in every precision, such as `-0.5` and `exponent(6.0)`."""
    match expr:
        case Op("neg", (Real(value),)):
            return Real(-value)
        case Op("exponent", (Int(value) | Real(value),)):
            return Int(exponent(value))
        case Round(IntType() as element, Int(value)):
            return Int(min(max(value, element.lowest), element.largest))
        case Bitcast(IntType() as element, Int(code)):
            return Int(element.value(code % (1 << element.bits)))
    return expr
