"""The integer solver behind the layout checks, against enumeration."""

import itertools
import random

import pytest

from garrison_dsl.ir.expr import Index, Int, constant, substitute
from garrison_dsl.language.searches import find_disagreement, find_outside
from garrison_dsl.language.solver import Solver, value_of

INDICES = (Index("n"), Index("k"))


def random_subscript(generator, depth):
    if depth == 0:
        return generator.choice(INDICES)
    left, number = random_subscript(generator, depth - 1), generator.choice([2, 3, 4, 5, 8])
    right = random_subscript(generator, generator.randrange(depth))
    return generator.choice([left // number, left % number, left * number + right, left - right, left + number])


def slot(subscripts, element):
    return tuple(constant(substitute(each, dict(zip(INDICES, map(Int, element))))) for each in subscripts)


@pytest.mark.parametrize("seed", range(3))
def test_random_constraints(seed):
    generator = random.Random(seed)
    box = [(4, *(sign * (axis == each) for each in range(3))) for axis in range(3) for sign in (1, -1)]
    for _ in range(100):
        rows = [tuple(generator.randint(-7, 7) for _ in range(4)) for _ in range(4)]
        zeros = rows[: generator.randint(0, 2)]

        def holds(point, rows=rows, zeros=zeros):
            return all(value_of(row, point) >= 0 for row in rows + box) and not any(value_of(z, point) for z in zeros)

        solution = Solver().solve(zeros, rows + box, 4)
        if solution is None:
            assert not any(holds([1, *point]) for point in itertools.product(range(-4, 5), repeat=3)), rows
        else:
            assert holds(solution), rows


@pytest.mark.parametrize("seed", range(3))
def test_random_layouts(seed):
    generator = random.Random(seed)
    for _ in range(50):
        shape = generator.randint(1, 9), generator.randint(1, 17)
        extents = dict(zip(INDICES, shape))
        subscripts = [random_subscript(generator, generator.randint(1, 3)) for _ in range(generator.randint(1, 3))]
        slots = {element: slot(subscripts, element) for element in itertools.product(*map(range, shape))}

        pair = find_disagreement(extents, subscripts, INDICES, Solver())
        assert (pair is None) == (len(set(slots.values())) == len(slots)), subscripts
        assert pair is None or (pair[0] != pair[1] and slots[pair[0]] == slots[pair[1]])

        outside = [element for element, values in slots.items() if values[0] not in range(6)]
        found = find_outside(extents, subscripts[0], 6, Solver())
        assert found in outside if outside else found is None
