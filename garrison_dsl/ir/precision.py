"""How far a plan's sums may be from real arithmetic, at worst and typically."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

FLOAT32_BITS = 24


@dataclass(frozen=True)
class Precision:
    """A sum of `a * b` may be off by `relative * sum |a * b| + underflow * (sum |a| + sum |b|)`.

    `relative` covers the roundings of both operands and the accumulation; `underflow` is the absolute error of a
    factor that is rounded to a subnormal. A magnitude takes absolute values at each real `+` and `-` of its expression.

    Where the products' signs are random, the error's standard deviation is at most `typical * sqrt(sum (a * b)^2)`.
    """

    relative: float
    underflow: float = 0.0
    noise: float | None = None  # `typical`, if the errors' sources are known
    accumulator_bits: int = FLOAT32_BITS

    @property
    def typical(self) -> float:
        return self.relative / 2 if self.noise is None else self.noise

    @staticmethod
    def of_float32_sum(k: int, underflow: float) -> Precision:
        """Decoding in float32, and adding `k` products in runs of at least 16.

        Tensor cores truncate each partial sum towards zero, so these errors are not taken to cancel each other.
        """
        relative = (k / 16 + 64) * 2.0**-23
        return Precision(relative, underflow, relative)

    def with_roundings(self, count: int, unit: float) -> Precision:
        """Each product also meets `count` independent errors, each at most `unit` of its size."""
        noise = math.hypot(self.typical, math.sqrt(count) * unit / 2)
        return replace(self, relative=self.relative + count * unit, noise=noise)

    def with_short_accumulator(self, bits: int, run: int, instruction_k: int, mantissa: int) -> Precision:
        """`run` products are added with only `bits` bits before they are promoted to float32.

        Each product may lose a last place of the largest. In its own instruction, a subnormal counts as normal.
        """
        last_places = run + (instruction_k + 1) * ((1 << mantissa) - 1)
        return replace(self.with_roundings(last_places, 2.0 ** (1 - bits)), accumulator_bits=bits)
