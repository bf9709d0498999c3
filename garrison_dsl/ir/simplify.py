"""Simplifying index arithmetic. It is what shows that a scale stays constant over a run of elements."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from garrison_dsl.ir.expr import COMPARISONS, INTEGER_OPS, LONGEST_CHAIN, Expr, Int, Op, chain, op, substitute, walk
from garrison_dsl.ir.lengths import is_run_time_length
from garrison_dsl.ir.lowered import Axis, Var
from garrison_dsl.ir.ranges import interval

_MOST_TRIALS = 8  # each trial takes time in step with the expression, so their number must not grow with it


@dataclass(frozen=True)
class Linear:
    """A constant plus whole multiples of terms that cannot be taken apart."""

    terms: dict[Expr, int]
    constant: int = 0

    @staticmethod
    def of(expr: Expr) -> Linear:
        terms: dict[Expr, int] = {}
        constant, pending = 0, [(expr, 1)]
        while pending:
            part, factor = pending.pop()
            match part:
                case Int(value):
                    constant += value * factor
                case Op("+" | "-" as name, (a, b)):
                    pending += [(b, factor if name == "+" else -factor), (a, factor)]
                case Op("neg", (a,)):
                    pending.append((a, -factor))
                case Op("*", (a, Int(by))) | Op("*", (Int(by), a)):
                    pending.append((a, factor * by))
                case Op("*", (a, Op("*", (count, Int(by))))) if is_run_time_length(count):
                    pending.append((a * count, factor * by))  # this shows how rows of that length are aligned
                case _:
                    terms[part] = terms.get(part, 0) + factor
        return Linear({term: factor for term, factor in terms.items() if factor}, constant)

    def plus(self, other: Linear) -> Linear:
        terms = {term: self.terms.get(term, 0) + other.terms.get(term, 0) for term in self.terms | other.terms}
        return Linear({term: factor for term, factor in terms.items() if factor}, self.constant + other.constant)

    def times(self, factor: int) -> Linear:
        return Linear({term: each * factor for term, each in self.terms.items() if factor}, self.constant * factor)

    def split(self, divisor: int) -> tuple[Linear, Linear]:
        """`quotient` and `rest` such that this is `quotient * divisor + rest`."""
        whole = {term: factor // divisor for term, factor in self.terms.items() if factor % divisor == 0}
        rest = {term: factor for term, factor in self.terms.items() if factor % divisor}
        return Linear(whole, self.constant // divisor), Linear(rest, self.constant % divisor)

    @property
    def divisor(self) -> int:
        """The largest number known to divide every value; 0 if the value is 0."""
        return math.gcd(self.constant, *self.terms.values())

    @property
    def expr(self) -> Expr:
        terms = sorted(self.terms.items(), key=lambda item: -item[1])
        added = [term * factor for term, factor in terms if factor > 0]
        taken = [term * -factor for term, factor in terms if factor < 0]
        total = chain("+", added) if added else Int(max(self.constant, 0))
        for term in taken if len(taken) <= LONGEST_CHAIN else [chain("+", taken)]:
            total = total - term
        if self.constant < 0:
            return total - -self.constant
        return total + self.constant if added else total


@lru_cache(maxsize=1 << 16)
def simplify(expr: Expr) -> Expr:
    """The same value, in a normal form. Real arithmetic keeps its order."""
    children = tuple(map(simplify, expr.children))
    expr = expr if children == expr.children else expr.with_children(children)
    if not expr.integer:
        return expr
    if isinstance(expr, Op) and all(arg.integer for arg in expr.args):
        expr = _simplify_operation(expr)
    if not isinstance(expr, Op | Axis | Var) or not expr.integer:
        return expr
    low, high = interval(expr)
    return Int(low) if low == high else expr


def _simplify_operation(expr: Op) -> Expr:
    match expr.name, expr.args:
        case "//", (dividend, Int(divisor)):
            return _divide(dividend, divisor)[0]
        case "%", (dividend, Int(divisor)):
            return _divide(dividend, divisor)[1]
        case "cdiv", (dividend, Int(divisor)) if is_run_time_length(dividend):
            return _divide(dividend + (divisor - 1), divisor)[0]
        case (("+" | "-" | "*" | "neg"), _):
            return _rejoin(Linear.of(expr)).expr
        case (("min" | "max"), (a, b)):
            low, high = interval(Linear.of(a - b).expr)
            if high <= 0 or low >= 0:
                return a if (high <= 0) == (expr.name == "min") else b
        case "clamp", (value, lowest, highest):
            if interval(lowest)[1] <= interval(value)[0] and interval(value)[1] <= interval(highest)[0]:
                return value
        case name, (a, b) if name in COMPARISONS:
            low, high = interval(Linear.of(a - b).expr)
            outcomes = {INTEGER_OPS[name](difference, 0) for difference in (low, high, min(max(0, low), high))}
            if len(outcomes) == 1:
                return Int(int(outcomes.pop()))
    return expr


@lru_cache(maxsize=1 << 16)
def _divide(dividend: Expr, divisor: int) -> tuple[Expr, Expr]:
    """The floored quotient and the remainder."""
    whole, rest = Linear.of(dividend).split(divisor)
    quotient, remainder = _divide_rest(rest, divisor)
    return whole.plus(Linear.of(quotient)).expr, Linear.of(remainder).expr


def _divide_rest(rest: Linear, divisor: int) -> tuple[Expr, Expr]:
    low, high = interval(rest.expr)
    if low // divisor == high // divisor:
        return Int(low // divisor), rest.expr - low // divisor * divisor
    # (step * coarse + fine) // divisor does not depend on `fine` while 0 <= fine < step and step divides divisor.
    for step in sorted({math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}, reverse=True):
        coarse, fine = rest.split(step)
        low, high = interval(fine.expr)
        if low >= 0 and high < step:
            quotient, remainder = _divide(coarse.expr, divisor // step)
            return quotient, remainder * step + fine.expr
    match rest.expr:
        case Op("//", (inner, Int(first))):
            return _divide(inner, first * divisor)[0], rest.expr % divisor
        case Op("%", (inner, Int(modulus))) if modulus % divisor == 0:
            quotient, remainder = _divide(inner, divisor)
            return _divide(quotient, modulus // divisor)[1], remainder
    return rest.expr // divisor, rest.expr % divisor


def _rejoin(form: Linear) -> Linear:
    """Turn `x // c * c + x % c` back into `x`."""
    for term, factor in form.terms.items():
        match term:
            case Op("%", (dividend, Int(divisor))):
                quotient = Linear.of(_divide(dividend, divisor)[0]).times(factor * divisor)
                if quotient.terms and all(form.terms.get(each) == count for each, count in quotient.terms.items()):
                    parts = quotient.plus(Linear({term: factor}))
                    return _rejoin(form.plus(parts.times(-1)).plus(Linear.of(dividend).times(factor)))
    return form


def at(expr: Expr, places: dict[Axis, Expr]) -> Expr:
    """The expression at these values of its axes."""
    return simplify(substitute(expr, places))


def is_multiple(expr: Expr, factor: int) -> bool:
    """Whether the expression is known to be a multiple of `factor`."""
    return Linear.of(expr).divisor % factor == 0


def is_constant_over(expr: Expr, axis: Axis, run: int) -> bool:
    """Whether the expression keeps its value over each aligned run of `run` steps of the axis."""
    runs = interval(op("cdiv", axis.extent, run))[1]
    return "$step" not in at(expr, {axis: Var("$run", runs - 1) * run + Var("$step", run - 1)}).indices


@lru_cache(maxsize=1 << 12)
def group_size(expr: Expr, axis: Axis) -> int:
    """The longest aligned run of the axis over which the expression is constant; 0 if it never varies."""
    if axis.name not in expr.indices:
        return 0
    divisions = (each.args[1] for each in walk(expr) if isinstance(each, Op) and each.name == "//")
    lengths = {each.value for each in divisions if isinstance(each, Int) and each.value <= 1 << 24}
    if len(lengths) > _MOST_TRIALS:
        lengths = {math.gcd(*lengths)}
    runs = {run for length in lengths for small in _small_divisors(length) for run in (small, length // small)}
    return next((run for run in sorted(runs, reverse=True) if is_constant_over(expr, axis, run)), 1)


def _small_divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
