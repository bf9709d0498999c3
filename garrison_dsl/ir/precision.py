"""How far a plan's sums may be from real arithmetic."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    """A sum of `a * b` may be off by `relative * sum |a * b| + underflow * (sum |a| + sum |b|)`.

    `relative` covers the roundings of both operands and the accumulation; `underflow` is the absolute error of a
    factor that is rounded to a subnormal. A magnitude takes absolute values at each real `+` and `-` of its expression.
    """

    relative: float
    underflow: float = 0.0
