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
            assert layout(index) == layout(coordinate) == layout(a, layout[1].index((b, c))) == a * x + b * y + c * z
            assert layout.index(coordinate) == index
        assert layout.cosize == max(offsets(layout)) + 1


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


def test_a_layout_and_its_complement_cover_everything_once():
    for whole in map(bijection, draws()):
        assert sorted(offsets(Layout.of(whole[0], whole[0].complement(whole.size)))) == list(range(whole.size))


def test_dividing_numbers_the_tiles():
    for layout in map(bijection, draws()):
        tile = layout[0].size
        divided = layout.divide(tile)
        assert divided[0].size == tile and offsets(divided) == offsets(layout)
    tiles = Layout.ordered((6, 10), (1, 0)).divide((3, 5))
    assert tiles((2, 4), (1, 1)) == 5 * 10 + 9


def test_a_product_of_bijections_is_a_bijection_that_repeats_the_first():
    for rng in draws():
        tile, grid = bijection(rng, 3), bijection(rng, 2)
        product = tile.product(grid)
        assert offsets(product) == [inner + tile.size * outer for outer in offsets(grid) for inner in offsets(tile)]


def test_text_forms():
    layout = Layout((2, (2, 3)), (2, (1, 4)))
    assert str(layout) == "(2,(2,3)):(2,(1,4))"
    assert layout.draw() == " 0  1  4  5  8  9\n 2  3  6  7 10 11"


@pytest.mark.parametrize(
    "build",
    [
        lambda: Layout((2, 3), 1),
        lambda: Layout(0, 1),
        lambda: Layout.ordered((2, 3), (0,)),
        lambda: Layout((2, 2), (1, 4)).inverse(),
        lambda: Layout((2, 2), (1, 3)).complement(12),
        lambda: Layout((2, 2), (1, 2))(0, 0, 0),
    ],
)
def test_what_is_not_a_layout_is_refused(build):
    with pytest.raises(ValueError):
        build()
