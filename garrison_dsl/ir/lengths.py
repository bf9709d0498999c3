"""The length of a sum that is left to run time. What all its values have in common shows in its expression."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from garrison_dsl.ir.expr import Expr, Op, Size, op, walk


@dataclass(frozen=True)
class Lengths:
    """The values of a size that share a binary: the positive multiples of `multiple` up to `most`."""

    name: str
    multiple: int
    most: int

    @property
    def expr(self) -> Expr:
        """It equals the size at each of these values, and the simplifier sees its divisor and its range."""
        return op("clamp", Size(self.name) // self.multiple, 1, self.most // self.multiple) * self.multiple

    def __str__(self) -> str:
        return f"every {'value' if self.multiple == 1 else f'multiple of {self.multiple}'} up to {self.most}"


@lru_cache(maxsize=1 << 12)
def is_run_time_length(expr: Expr) -> bool:
    """Whether this is such a length, or is computed from one and from sizes alone. No other size is ever clamped."""
    if expr.indices or Size not in expr.kinds:
        return False
    return any(isinstance(each, Op) and each.name == "clamp" for each in walk(expr))
