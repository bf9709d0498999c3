"""A core's values, found by trying every code, and the carriers that hold them exactly."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from garrison_dsl.hardware.instructions import Carrier
from garrison_dsl.ir.expr import Bitcast, Expr, Int
from garrison_dsl.ir.lowered import Code, Slot, bit_field
from garrison_dsl.ir.numbers import evaluate, holds_exactly
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.types import all_values
from garrison_dsl.passes.factor import code_bits
from garrison_dsl.plan.results import Operand


@dataclass(frozen=True)
class Joined:
    """An element's codes, side by side in one integer, the first in the lowest bits."""

    parts: tuple[Expr, ...]

    @property
    def bits(self) -> int:
        return sum(map(code_bits, self.parts))

    @property
    def code(self) -> Expr:
        total: Expr = Int(0)
        for part, first in self._first_bits():
            raw = Code(part, part.type) if isinstance(part, Slot) else part - interval(part)[0]
            total = total + raw * (1 << first)
        return total

    def parts_of(self, code: Expr) -> dict[Expr, Expr]:
        """Each part's value, given the joined code."""
        values: dict[Expr, Expr] = {}
        for part, first in self._first_bits():
            raw = bit_field(code, first, code_bits(part)) if len(self.parts) > 1 else code
            values[part] = Bitcast(part.type, raw) if isinstance(part, Slot) else raw + interval(part)[0]
        return values

    def numbers_of(self, code: int) -> dict[Expr, float]:
        values: dict[Expr, float] = {}
        for part, first in self._first_bits():
            raw = code >> first & (1 << code_bits(part)) - 1
            values[part] = part.type.value(raw) if isinstance(part, Slot) else raw + interval(part)[0]
        return values

    def _first_bits(self) -> list[tuple[Expr, int]]:
        return [(part, sum(map(code_bits, self.parts[:number]))) for number, part in enumerate(self.parts)]


@lru_cache(maxsize=256)
def tabulate(expr: Expr, codes: Joined) -> tuple[float, ...]:
    """The expression's value for every joined code; NaN where it is not finite."""
    return tuple(evaluate(expr, codes.numbers_of(code)) for code in range(1 << codes.bits))


def core_values(operand: Operand) -> tuple[float, ...] | None:
    codes = Joined(operand.codes)
    if operand.form is None or not 0 < codes.bits <= 8:
        return None
    values = tabulate(operand.form.core, codes)
    return values if finite(values) else None


def finite(values: tuple[float, ...]) -> list[float]:
    return sorted({value for value in values if math.isfinite(value)})


def exact_unit(operand: Operand, carrier: Carrier) -> float | None:
    """The power of two nearest 1 such that `(core - zero) / unit` is always exact in the carrier."""
    values = core_values(operand)
    if values is None or operand.form is None:
        return None
    needed = finite(values)
    if operand.form.zero is not None:
        low, high = interval(operand.form.zero)
        if high - low > 255:
            return None
        needed = list(range(int(needed[0]) - high, int(needed[-1]) - low + 1))
    if not any(map(math.isnan, all_values(carrier))) and any(map(math.isnan, values)):
        return None
    units = (2.0**power for power in sorted(range(-8, 9), key=abs))
    return next((unit for unit in units if holds_exactly(carrier, (value / unit for value in needed))), None)
