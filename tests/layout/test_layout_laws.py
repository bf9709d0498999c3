import random

import pytest

from garrison_dsl.ir.expr import Index, Int, constant, substitute
from garrison_dsl.ir.text import show
from garrison_dsl.layout import Layout


def bijection(rng, digits=4):
    extents = [rng.choice([1, 2, 2, 3, 4, 5]) for _ in range(digits)]
    cut = rng.randrange(1, digits)
    return Layout.ordered((tuple(extents[:cut]), tuple(extents[cut:])), tuple(rng.sample(range(digits), digits)))


def arbitrary(rng):
    a, b, c = (rng.choice([1, 2, 3, 4, 6]) for _ in range(3))
    x, y, z = (rng.choice([0, 1, 2, 3, 4, 6, 12]) for _ in range(3))
    return Layout((a, (b, c)), (x, (y, z)))


def offsets(layout):
    return [layout(index) for index in range(layout.size)]


def draws(count=60):
    return map(random.Random, range(count))


def test_an_offset_is_the_dot_product_of_coordinate_and_stride():
    for layout in map(arbitrary, draws()):
        x, (y, z) = layout.stride
        for index in range(layout.size):
            a, (b, c) = coordinate = layout.coordinate(index)
            assert layout(index) == layout(coordinate) == layout(a, b + layout[1][0].size * c) == a * x + b * y + c * z


def test_expressions_agree_with_integers():
    for layout in map(arbitrary, draws(20)):
        symbolic = layout(Index("i"))
        assert [constant(substitute(symbolic, {Index("i"): Int(i)})) for i in range(layout.size)] == offsets(layout)
    assert show(Layout((4, 8), (2, 16))(Index("i"))) == "i % 4 * 2 + i // 4 * 16"


def test_coalescing_keeps_the_function_and_is_idempotent():
    for layout in map(arbitrary, draws()):
        assert offsets(layout.coalesce()) == offsets(layout)
        assert layout.coalesce().coalesce() == layout.coalesce()
    assert Layout.compact((2, (1, 3), 5)).coalesce() == Layout(30, 1)


def test_a_composition_is_right_or_refused():
    composed = 0
    for rng in draws(600):
        outer, inner = arbitrary(rng), arbitrary(rng)
        try:
            result = outer.compose(inner)
        except ValueError:
            continue
        composed += 1
        assert offsets(result) == [outer(offset) for offset in offsets(inner)]
        assert [mode.size for mode in result.modes] == [mode.size for mode in inner.modes]
    assert 150 < composed < 600


def test_an_inverse_undoes_its_layout():
    for layout in map(bijection, draws()):
        identity = list(range(layout.size))
        assert offsets(layout.inverse().compose(layout)) == offsets(layout.compose(layout.inverse())) == identity


def test_text_forms():
    layout = Layout((2, (2, 3)), (2, (1, 4)))
    assert str(layout) == "(2,(2,3)):(2,(1,4))"


@pytest.mark.parametrize(
    "build",
    [
        lambda: Layout((2, 3), 1),
        lambda: Layout(0, 1),
        lambda: Layout.ordered((2, 3), (0,)),
        lambda: Layout((2, 2), (1, 4)).inverse(),
        lambda: Layout((2, 2), (1, 2))(0, 0, 0),
    ],
)
def test_what_is_not_a_layout_is_refused(build):
    with pytest.raises(ValueError):
        build()
