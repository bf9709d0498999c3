"""Layouts and their operations. The first mode varies fastest; any radix is allowed.

    (2,(2,3)):(2,(1,4))      0  1  4  5  8  9       row: first mode; column: second mode
                             2  3  6  7 10 11

An operation whose result is not a layout raises ValueError.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Nested = int | tuple["Nested", ...]


@dataclass(frozen=True)
class Layout:
    shape: Nested
    stride: Nested

    def __post_init__(self) -> None:
        if _profile(self.shape) != _profile(self.stride):
            raise ValueError(f"the shape and the stride of {self} are not nested alike")
        if any(extent < 1 or stride < 0 for extent, stride in self.digits):
            raise ValueError(f"{self} has an extent below 1 or a negative stride")

    @staticmethod
    def compact(shape: Nested) -> Layout:
        """The identity on `shape`: the first mode has stride 1."""
        return Layout.ordered(shape, tuple(range(len(_flatten(shape)))))

    @staticmethod
    def ordered(shape: Nested, order: Nested) -> Layout:
        """A bijection whose strides grow with `order`, which has one rank per extent: (1, 0) is row-major."""
        extents, ranks = _flatten(shape), _flatten(order)
        if len(extents) != len(ranks):
            raise ValueError(f"the order {order} needs one rank for each extent of {shape}")
        strides, step = [0] * len(extents), 1
        for digit in sorted(range(len(ranks)), key=ranks.__getitem__):
            strides[digit], step = step, step * extents[digit]
        return Layout(shape, _nest(shape, iter(strides)))

    @staticmethod
    def of(*modes: Layout) -> Layout:
        """The layout that has these top-level modes."""
        return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))

    @property
    def digits(self) -> list[tuple[int, int]]:
        """Every (extent, stride) without the nesting, fastest first."""
        return list(zip(_flatten(self.shape), _flatten(self.stride)))

    @property
    def modes(self) -> tuple[Layout, ...]:
        if isinstance(self.shape, tuple) and isinstance(self.stride, tuple):
            return tuple(map(Layout, self.shape, self.stride))
        return (self,)

    @property
    def size(self) -> int:
        return math.prod(_flatten(self.shape))

    def __getitem__(self, mode: int) -> Layout:
        return self.modes[mode]

    def __call__(self, *coordinates: Any) -> Any:
        """The offset of an index, or of one coordinate per mode: ints, `Expr`s or nested tuples of them."""
        if len(coordinates) != 1:
            return sum(mode(each) for mode, each in zip(self.modes, coordinates, strict=True))
        (index,) = coordinates
        if isinstance(index, tuple):
            return self(*index)
        merged = self.coalesce()
        places = _flatten(merged.coordinate(index))
        # Seeded with index * 0 so that an `Expr` gives an `Expr` even when every stride is 0.
        return sum((place * stride for place, (_, stride) in zip(places, merged.digits)), index * 0)

    def coordinate(self, index: Any) -> Any:
        """The coordinate of an index, nested like the shape. The slowest digit is not wrapped."""
        extents = _flatten(self.shape)
        places = [index // math.prod(extents[:digit]) for digit in range(len(extents))]
        wrapped = [place % extent for place, extent in zip(places[:-1], extents)] + places[-1:]
        return _nest(self.shape, iter(wrapped))

    def coalesce(self) -> Layout:
        """The same function of the index, with the fewest digits and no nesting."""
        return _from_digits(self.digits)

    def compose(self, other: Layout) -> Layout:
        """`i -> self(other(i))`, with the modes of `other`. The slowest digit of `self` extends as far as needed."""
        outer = self.coalesce().digits
        reached = [0] * len(outer)
        pieces = []
        for extent, stride in other.digits:
            steps = _split(extent, stride, [radix for radix, _ in outer])
            for digit, count, step in steps:
                reached[digit] += (count - 1) * step
            pieces.append(_from_digits([(count, step * outer[digit][1]) for digit, count, step in steps]))
        if any(top >= radix for top, (radix, _) in zip(reached[:-1], outer)):
            raise ValueError(f"{self} after {other} is not a layout: one digit carries into the next")
        shapes, strides = (piece.shape for piece in pieces), (piece.stride for piece in pieces)
        return Layout(_nest(other.shape, shapes), _nest(other.shape, strides))

    def inverse(self) -> Layout:
        """From offset back to index."""
        places = _flatten(Layout.compact(self.shape).stride)
        by_stride = sorted((stride, extent, place) for (extent, stride), place in zip(self.digits, places))
        if _from_digits([(extent, stride) for stride, extent, _ in by_stride]).digits != [(self.size, self.size > 1)]:
            raise ValueError(f"{self} has no inverse: it is not a bijection onto 0..{self.size - 1}")
        return _from_digits([(extent, place) for _, extent, place in by_stride])

    def __str__(self) -> str:
        return f"{_show(self.shape)}:{_show(self.stride)}"


def _split(extent: int, stride: int, radices: list[int]) -> list[tuple[int, int, int]]:
    """Spread `extent` steps of `stride` over a mixed radix, as (digit, count, step in that digit)."""
    steps = []
    for digit, radix in enumerate(radices[:-1]):
        if (extent - 1) * stride < radix:
            return [*steps, (digit, extent, stride)]
        if stride % radix == 0:
            stride //= radix
        elif radix % stride == 0 and extent % (radix // stride) == 0:
            steps.append((digit, radix // stride, stride))
            extent, stride = extent // (radix // stride), 1
        else:
            raise ValueError(f"{extent} steps of {stride} do not divide evenly among digits of radix {radix}")
    return [*steps, (len(radices) - 1, extent, stride)]


def _from_digits(digits: list[tuple[int, int]]) -> Layout:
    merged: list[tuple[int, int]] = []
    for extent, stride in digits:
        if merged and math.prod(merged[-1]) == stride:
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        elif extent != 1:
            merged.append((extent, stride))
    if len(merged) > 1:
        return Layout(*zip(*merged))
    return Layout(*merged[0]) if merged else Layout(1, 0)


def _flatten(tree: Any) -> list[Any]:
    return [leaf for branch in tree for leaf in _flatten(branch)] if isinstance(tree, tuple) else [tree]


def _nest(like: Nested, leaves: Iterator[Any]) -> Any:
    return tuple(_nest(branch, leaves) for branch in like) if isinstance(like, tuple) else next(leaves)


def _profile(tree: Nested) -> Nested:
    return tuple(map(_profile, tree)) if isinstance(tree, tuple) else 0


def _show(tree: Nested) -> str:
    return f"({','.join(map(_show, tree))})" if isinstance(tree, tuple) else str(tree)
