"""Folding power-of-two scales into an 8-bit float, so that partial sums are promoted once a stage and not once a run.

A run's scale is stored as its distance from the largest one in the stage, which alone is promoted. Adding that distance
to the exponents in a table of eight magnitudes is exact while they stay normal. Packing checks each element.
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

_SHORTEST_RUN, _LEAST_SPAN = 32, 8
# A word holds two registers: magnitudes in the nibbles that a permute reads, signs where one mask finds them.
PLACES = tuple(
    (*(slot * 4 + bit for bit in range(3)), slot // 8 * 32 + slot % 4 * 8 + (3 if slot % 8 >= 4 else 7))
    for slot in range(THREAD_CODES)
)


@dataclass(frozen=True)
class Fold:
    carrier: FloatType
    values: tuple[float, ...]
    lift: int  # the power of two that makes the smallest magnitude normal
    span: int  # how many binades a run's scale may lie below the largest
    top: Expr  # the largest scale's code
    rise: Expr  # from 0 to `span`

    @staticmethod
    def of(operand: Operand, carrier: Carrier) -> Fold | None:
        form, values, along = operand.form, core_values(operand), operand.along
        if not (form and values and isinstance(carrier, FloatType)) or (carrier.bits, len(values)) != (8, 16):
            return None
        scale, sizes = form.scales[0] if len(form.scales) == 1 else None, sorted({abs(each) for each in values} - {0})
        if not (isinstance(scale, Slot) and scale.type == E8M0) or form.zero is not None or form.offset is not None:
            return None
        run = math.gcd(group_size(scale, along), K_TILE)
        if not (_SHORTEST_RUN <= run < K_TILE and 0 < len(sizes) < 8 and all(map(math.isfinite, values))):
            return None
        lift = 2 - carrier.bias - math.frexp(sizes[0])[1]
        span = math.floor(math.log2(carrier.largest / sizes[-1])) - lift
        if span < _LEAST_SPAN or not holds_exactly(carrier, (math.ldexp(size, lift) for size in sizes)):
            return None
        code, first = Code(scale, E8M0), along // K_TILE * K_TILE
        codes = [at(code, {along: op("min", first + step, along.extent - 1)}) for step in range(0, K_TILE, run)]
        top = reduce(lambda a, b: op("max", a, b), codes)
        return Fold(carrier, values, lift, span, top, simplify(op("clamp", code - top + span, 0, span)))

    @property
    def multiplier(self) -> float:
        return 2.0 ** -(self.lift + self.span)

    @property
    def recode(self) -> tuple[int, ...]:
        return tuple(self._magnitudes.index(abs(value)) + 8 * (value < 0) for value in self.values)

    @property
    def scale(self) -> Expr:
        """What a run's scale comes to."""
        return op("*", Bitcast(E8M0, self.top), op("exp2", op("*", self.rise - self.span, 1.0)))

    def register(self, number: int, exponent: Expr) -> Expr:
        """`exponent` is the run's rise, at the place of the carrier's exponent."""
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
