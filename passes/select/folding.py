"""Folding power-of-two scales into an FP8 carrier, so that promotion happens once a K tile and not once a group.

A group's scale is stored as its distance from the largest scale in the K tile, which alone is promoted. Adding that
distance to the exponents in a table of eight magnitudes is exact while they stay normal. Packing checks each element.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from garrison_dsl.hardware.instructions import Carrier
from garrison_dsl.ir.expr import Bitcast, Expr, op
from garrison_dsl.ir.lowered import Code, Slot, word
from garrison_dsl.ir.numbers import holds_exactly, nearest_code
from garrison_dsl.ir.simplify import at, group_size, simplify
from garrison_dsl.ir.types import E8M0, FloatType
from garrison_dsl.passes.select.cores import core_values
from garrison_dsl.plan.packing import K_TILE, THREAD_CODES, code_word
from garrison_dsl.plan.results import Operand

_SMALLEST_GROUP, _LEAST_SPAN = 32, 8
# A word holds the codes of two registers. Magnitudes lie in the nibbles that prmt reads, and signs under one mask.
PLACES = tuple(
    (*(slot * 4 + bit for bit in range(3)), slot // 8 * 32 + slot % 4 * 8 + (3 if slot % 8 >= 4 else 7))
    for slot in range(THREAD_CODES)
)


@dataclass(frozen=True)
class Fold:
    carrier: FloatType
    values: tuple[float, ...]
    lift: int  # the power of two that makes the smallest magnitude normal
    span: int  # how many binades a group's scale may lie below the largest
    top: Expr  # the largest scale's code
    rise: Expr  # how far a group's scale lies above the smallest that is allowed: from 0 to `span`

    @staticmethod
    def of(operand: Operand, carrier: Carrier) -> Fold | None:
        """None unless the operand is 4-bit codes of up to seven magnitudes, times one E8M0 scale for each group."""
        form, values, along = operand.form, core_values(operand), operand.along
        if not (form and values and isinstance(carrier, FloatType)) or carrier.bits != 8 or len(values) != 16:
            return None
        if len(form.scales) != 1 or form.zero is not None or form.offset is not None:
            return None
        (scale,) = form.scales
        if not (isinstance(scale, Slot) and scale.type == E8M0):
            return None
        group = math.gcd(group_size(scale, along), K_TILE)
        magnitudes = sorted({abs(each) for each in values} - {0})
        if not (_SMALLEST_GROUP <= group < K_TILE and 0 < len(magnitudes) < 8 and all(map(math.isfinite, values))):
            return None
        lift = 2 - carrier.bias - math.frexp(magnitudes[0])[1]
        span = math.floor(math.log2(carrier.largest / magnitudes[-1])) - lift
        if span < _LEAST_SPAN or not holds_exactly(carrier, (math.ldexp(each, lift) for each in magnitudes)):
            return None
        code, tile_start = Code(scale, E8M0), along // K_TILE * K_TILE
        codes = [at(code, {along: op("min", tile_start + k, along.extent - 1)}) for k in range(0, K_TILE, group)]
        top = reduce(lambda a, b: op("max", a, b), codes)
        return Fold(carrier, values, lift, span, top, simplify(op("clamp", code - top + span, 0, span)))

    @property
    def multiplier(self) -> float:
        return 2.0 ** -(self.lift + self.span)

    @property
    def recode(self) -> tuple[int, ...]:
        """A zero keeps its sign, so that the packing can be undone."""
        return tuple(self._magnitudes.index(abs(value)) + 8 * (math.copysign(1, value) < 0) for value in self.values)

    @property
    def scale(self) -> Expr:
        """The scale that a group ends up with. It differs from the stored one if that lies more than `span` below."""
        return op("*", Bitcast(E8M0, self.top), op("exp2", op("*", self.rise - self.span, 1.0)))

    def register(self, number: int, exponent: Expr) -> Expr:
        """One register of the carrier. `exponent` is the group's `rise`, shifted to the carrier's exponent field."""
        codes, tables = code_word(number // 2), []
        for four in (self._magnitudes[:4], self._magnitudes[4:]):
            lowest = sum(
                nearest_code(self.carrier, math.ldexp(size, self.lift)) << 8 * i for i, size in enumerate(four)
            )
            tables.append(word("mad", exponent, sum(1 << 8 * i for i, size in enumerate(four) if size), lowest))
        selector = word("lop3_and_or", codes, 0x77777777, 0)
        if number % 2:
            selector, codes = word("shr", selector, 16), word("shl", codes, 4)
        return word("lop3_and_or", codes, 0x80808080, word("prmt", *tables, selector))

    @property
    def _magnitudes(self) -> list[float]:
        return sorted({0.0, *map(abs, self.values)})
