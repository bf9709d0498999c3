"""Integer solutions of linear constraints, by Pugh's Omega test. The time does not grow with the variables' ranges.

A row `(c, a1, a2, ...)` stands for `c + a1 * x1 + a2 * x2 + ...`, and a solution is `[1, x1, x2, ...]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

Row = tuple[int, ...]
Solution = list[int]

_BUDGET = 1_500_000  # coefficients handled; some tenths of a second


class TooHard(Exception):
    """The constraints were not decided within the budget."""


class Solver:
    """All the questions put to one solver share its budget."""

    def __init__(self) -> None:
        self._budget = _BUDGET

    def solve(self, zeros: Sequence[Row], nonnegatives: Sequence[Row], width: int) -> Solution | None:
        """A solution for which each of `zeros` is 0 and none of `nonnegatives` is below 0, if there is one."""
        substitutions: list[tuple[int, Row]] = []
        while True:
            self._spend((1 + len(zeros) + len(nonnegatives)) * width)
            tightened = _tighten(zeros, nonnegatives)
            if tightened is None:
                return None
            zeros, nonnegatives = tightened
            if not zeros:
                break
            variable, replacement = _reducing_substitution(zeros)
            substitutions.append((variable, replacement))
            zeros = [_substitute(row, variable, replacement) for row in zeros]
            nonnegatives = [_substitute(row, variable, replacement) for row in nonnegatives]
        solution = self._eliminate(nonnegatives, width) if nonnegatives else [1] + [0] * (width - 1)
        if solution is not None:
            for variable, replacement in reversed(substitutions):
                solution[variable] = value_of(replacement, solution)
        return solution

    def _eliminate(self, rows: Sequence[Row], width: int) -> Solution | None:
        """Removes one variable by pairing each of its lower bounds with each upper bound."""
        variable = min((v for v in range(1, width) if any(row[v] for row in rows)), key=lambda v: _cost(rows, v))
        lowers, uppers = [row for row in rows if row[variable] > 0], [row for row in rows if row[variable] < 0]
        others = [row for row in rows if not row[variable]]
        self._spend(len(lowers) * len(uppers) * width)
        real_shadow, dark_shadow = [], []
        for lower in lowers:
            for upper in uppers:
                a, b = lower[variable], -upper[variable]
                paired = tuple(b * low + a * up for low, up in zip(lower, upper))
                real_shadow.append(paired)
                # With this much room between the two bounds, an integer surely lies between them.
                dark_shadow.append((paired[0] - (a - 1) * (b - 1), *paired[1:]))

        solution = self.solve([], others + dark_shadow, width)
        if solution is not None:
            solution[variable] = 0
            floors = [-(value_of(row, solution) // row[variable]) for row in lowers]
            ceilings = [value_of(row, solution) // -row[variable] for row in uppers]
            solution[variable] = max(floors) if floors else min(ceilings)
            return solution
        if dark_shadow == real_shadow or self.solve([], others + real_shadow, width) is None:
            return None
        for plane in _splinters(lowers, uppers, variable, rows):
            if solution := self.solve([plane], rows, width):
                return solution
        return None

    def _spend(self, work: int) -> None:
        self._budget -= work
        if self._budget < 0:
            raise TooHard


def value_of(row: Row, solution: Solution) -> int:
    return sum(coefficient * value for coefficient, value in zip(row, solution))


def _tighten(zeros: Iterable[Row], nonnegatives: Iterable[Row]) -> tuple[list[Row], list[Row]] | None:
    """Divides out common factors, drops weaker copies and finds hidden equations. None for a contradiction."""
    equations: list[Row] = []
    for row in zeros:
        factor = math.gcd(*row[1:])
        if row[0] % factor if factor else row[0]:
            return None
        if factor:
            equations.append(tuple(entry // factor for entry in row))
    constants: dict[Row, int] = {}
    for row in nonnegatives:
        factor = math.gcd(*row[1:])
        if factor:
            direction = row[1:] if factor == 1 else tuple(entry // factor for entry in row[1:])
            constants[direction] = min(row[0] // factor, constants.get(direction, row[0] // factor))
        elif row[0] < 0:
            return None
    for direction, constant in constants.items():
        opposite = constants.get(tuple(-entry for entry in direction))
        if opposite is not None and constant + opposite < 0:
            return None
        if opposite is not None and constant + opposite == 0:
            equations.append((constant, *direction))
    return equations, [(constant, *direction) for direction, constant in constants.items()]


def _reducing_substitution(equations: Sequence[Row]) -> tuple[int, Row]:
    """A change of one variable that solves an equation or, as in Euclid's algorithm, shrinks its coefficients."""
    _, variable, row = min((abs(row[v]), v, row) for row in equations for v in range(1, len(row)) if row[v])
    pivot = row[variable]
    replacement = [-(entry // pivot) for entry in row]
    replacement[variable] = 0 if abs(pivot) == 1 else 1
    return variable, tuple(replacement)


def _substitute(row: Row, variable: int, replacement: Row) -> Row:
    weight = row[variable]
    if not weight:
        return row
    changed = [entry + weight * new for entry, new in zip(row, replacement)]
    changed[variable] -= weight
    return tuple(changed)


def _cost(rows: Sequence[Row], variable: int) -> tuple[int, int]:
    """Eliminating a variable is exact when all its lower bounds, or all its upper ones, have coefficient 1."""
    lowers = [row[variable] for row in rows if row[variable] > 0]
    uppers = [-row[variable] for row in rows if row[variable] < 0]
    return min(max(lowers, default=1), max(uppers, default=1)), len(lowers) * len(uppers)


def _splinters(lowers: Sequence[Row], uppers: Sequence[Row], variable: int, rows: Sequence[Row]) -> Iterable[Row]:
    """Planes that between them hold every solution which the dark shadow misses: as few as can be found."""
    choices: list[list[tuple[Row, int]]] = []
    for near, far in ((lowers, uppers), (uppers, lowers)):
        steepest = max(abs(row[variable]) for row in far)
        choices.append([(row, (abs(row[variable]) * (steepest - 1) - steepest) // steepest + 1) for row in near])
    # Two opposite rows bound a slab, which holds every solution of any kind.
    constants = {row[1:]: row[0] for row in rows}
    for row in rows:
        if (opposite := constants.get(tuple(-entry for entry in row[1:]))) is not None:
            choices.append([(row, row[0] + opposite + 1)])
    fewest = min(choices, key=lambda choice: sum(count for _, count in choice))
    return ((row[0] - distance, *row[1:]) for row, count in fewest for distance in range(count))
