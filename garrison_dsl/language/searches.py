"""Searches for elements whose subscripts agree, differ or leave a range. They are exact at any size.

The subscripts have no sizes left in them. Each `//` and `%` becomes a variable for its quotient. Where the solver
gives up, the first few elements are tried one by one; if they do not settle the question, `TooHard` is raised.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from garrison_dsl.ir.expr import Expr, Index, Int, Op, constant, substitute, walk
from garrison_dsl.language.solver import Row, Solution, Solver, TooHard

Linear = dict[int, int]  # the coefficient of each variable; variable 0 is the constant 1
Element = tuple[int, ...]

_MOST_VARIABLES = 120  # the solver recurses once for each
_NODES_TO_EVALUATE = 50_000


def find_disagreement(
    extents: Mapping[Expr, int], same: Sequence[Expr], different: Sequence[Expr], solver: Solver
) -> tuple[Element, Element] | None:
    """The first two elements that agree in all of `same` but not in all of `different`.

    `extents` has the range of each index and each field in the subscripts. An element lists only its indices.
    """
    try:
        return _solve_disagreement(extents, same, different, solver)
    except TooHard:
        first_in_slot: dict[tuple[int, ...], tuple[Element, list[int]]] = {}
        for element, values in _first_elements(extents, [*same, *different]):
            earlier, earlier_values = first_in_slot.setdefault(tuple(values[: len(same)]), (element, values))
            if earlier_values != values:
                return earlier, element
        return None


def find_outside(extents: Mapping[Expr, int], subscript: Expr, extent: int, solver: Solver) -> Element | None:
    """The first element for which the subscript is not in 0..extent-1."""
    try:
        return _solve_outside(extents, subscript, extent, solver)
    except TooHard:
        tried = _first_elements(extents, [subscript])
        return next((element for element, [value] in tried if not 0 <= value < extent), None)


def _first_elements(extents: Mapping[Expr, int], exprs: Sequence[Expr]) -> Iterator[tuple[Element, list[int]]]:
    """The elements of a corner of the tensor, with the values of `exprs`. Then `TooHard`, if there are more."""
    affordable = max(_NODES_TO_EVALUATE // sum(1 for expr in exprs for _ in walk(expr)), 1)
    corner = list(extents.values())
    while math.prod(corner) > affordable:
        corner[corner.index(max(corner))] //= 2
    for point in itertools.product(*map(range, corner)):
        place = dict(zip(extents, map(Int, point)))
        element = tuple(position for leaf, position in zip(extents, point) if isinstance(leaf, Index))
        yield element, [constant(substitute(expr, place)) for expr in exprs]
    if corner != list(extents.values()):
        raise TooHard


def _solve_disagreement(
    extents: Mapping[Expr, int], same: Sequence[Expr], different: Sequence[Expr], solver: Solver
) -> tuple[Element, Element] | None:
    open_questions = [subscript for subscript in different if subscript not in same]
    for subscript in reversed(open_questions):
        system = _System(extents)
        related = _related(subscript, same)
        system.zeros += [_combine(system.linear(expr, 0), system.linear(expr, 1), -1) for expr in related]
        gap = _combine(system.linear(subscript, 1), system.linear(subscript, 0), -1)
        system.nonnegatives.append(_combine(gap, {0: 1}, -1))
        if found := system.first_solution(solver, copies=2):
            return found[0], found[1]
    return None


def _solve_outside(extents: Mapping[Expr, int], subscript: Expr, extent: int, solver: Solver) -> Element | None:
    for sign, offset in ((-1, -1), (1, -extent)):
        system = _System(extents)
        system.nonnegatives.append(_combine({0: offset}, system.linear(subscript, 0), sign))
        if found := system.first_solution(solver, copies=1):
            return found[0]
    return None


def _related(subscript: Expr, others: Sequence[Expr]) -> list[Expr]:
    """The expressions in `others` that share a variable with the subscript, directly or through one another."""
    variables = {expr: {leaf for leaf in walk(expr) if not isinstance(leaf, Op | Int)} for expr in (subscript, *others)}
    reached, count = set(variables[subscript]), 0
    while count != len(reached):
        count = len(reached)
        reached.update(*(leaves for leaves in variables.values() if leaves & reached))
    return [expr for expr in dict.fromkeys(others) if variables[expr] & reached]


def _combine(left: Linear, right: Linear, weight: int) -> Linear:
    """left + weight * right."""
    total = {variable: left.get(variable, 0) + weight * right.get(variable, 0) for variable in left | right}
    return {variable: coefficient for variable, coefficient in total.items() if coefficient}


class _System:
    """Constraints on one or two elements, which are told apart by the number of their copy."""

    def __init__(self, extents: Mapping[Expr, int]) -> None:
        self.extents = extents
        self.zeros: list[Linear] = []
        self.nonnegatives: list[Linear] = []
        self._variables: dict[object, int] = {}
        self._forms: dict[tuple[Expr, int], Linear] = {}

    def linear(self, expr: Expr, copy: int) -> Linear:
        if (expr, copy) not in self._forms:
            self._forms[expr, copy] = self._translate(expr, copy)
        return self._forms[expr, copy]

    def first_solution(self, solver: Solver, copies: int) -> list[Element] | None:
        solution = self._solve(solver)
        if solution is None:
            return None
        indices = [index for index in self.extents if isinstance(index, Index)]
        variables = [[self._variables.get((index, copy)) for index in indices] for copy in range(copies)]
        with suppress(TooHard):  # any solution will do; the first is only easier to read
            for variable in filter(None, (variable for element in variables for variable in element)):
                solution = self._lowest(variable, solution, solver)
        return [tuple(solution[variable] if variable else 0 for variable in element) for element in variables]

    def _lowest(self, variable: int, solution: Solution, solver: Solver) -> Solution:
        """Fixes the variable at its lowest value, which is usually near 0."""
        low = 0
        while low < solution[variable]:
            trial = min(2 * low, (low + solution[variable]) // 2)
            if lower := self._solve(solver, {0: trial, variable: -1}):
                solution = lower
            else:
                low = trial + 1
        self.zeros.append({0: solution[variable], variable: -1})
        return solution

    def _solve(self, solver: Solver, *also: Linear) -> Solution | None:
        width = len(self._variables) + 1

        def rows(forms: Sequence[Linear]) -> list[Row]:
            return [tuple(form.get(variable, 0) for variable in range(width)) for form in forms]

        return solver.solve(rows(self.zeros), rows([*self.nonnegatives, *also]), width)

    def _translate(self, expr: Expr, copy: int) -> Linear:
        match expr:
            case Int(value):
                return {0: value}
            case Op("neg", (operand,)):
                return _combine({}, self.linear(operand, copy), -1)
            case Op("+" | "-" as name, (left, right)):
                return _combine(self.linear(left, copy), self.linear(right, copy), 1 if name == "+" else -1)
            case Op("*", (Int(factor), operand)) | Op("*", (operand, Int(factor))):
                return _combine({}, self.linear(operand, copy), factor)
            case Op("//", (operand, Int(divisor))):
                return self._quotient(self.linear(operand, copy), divisor)
            case Op("%", (operand, Int(divisor))):
                dividend = self.linear(operand, copy)
                return _combine(dividend, self._quotient(dividend, divisor), -divisor)
        variable = {self._variable((expr, copy)): 1}
        self._keep_below(variable, self.extents[expr])
        return variable

    def _quotient(self, dividend: Linear, divisor: int) -> Linear:
        # Whole multiples of the divisor are taken out first, so that k % 256 // 32 and k // 32 share a variable.
        whole = {v: coefficient // divisor for v, coefficient in dividend.items() if coefficient % divisor == 0}
        rest = _combine(dividend, whole, -divisor)
        key = (frozenset(rest.items()), divisor)
        is_new = key not in self._variables
        quotient = {self._variable(key): 1}
        if is_new:
            self._keep_below(_combine(rest, quotient, -divisor), divisor)
        return _combine(whole, quotient, 1)

    def _variable(self, key: object) -> int:
        if len(self._variables) > _MOST_VARIABLES:
            raise TooHard
        return self._variables.setdefault(key, len(self._variables) + 1)

    def _keep_below(self, form: Linear, extent: int) -> None:
        self.nonnegatives += [form, _combine({0: extent - 1}, form, -1)]
