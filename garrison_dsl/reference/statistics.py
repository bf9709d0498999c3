"""Whether the errors of an output's rows, columns, tiles and whole are larger than rounding explains."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

TILE = 16
# A right output fails one test with a probability below exp(-_RARITY), which is about 1e-11.
_RARITY = 25


@dataclass(frozen=True)
class Region:
    """`size` is the root mean square of its errors, in standard deviations."""

    name: str
    size: float
    limit: float

    @property
    def load(self) -> float:
        return self.size / self.limit


def fullest_regions(deviations: Tensor, row_likeness: float, column_likeness: float) -> Iterator[Region]:
    """Yields one region of each kind: the first that is over its limit, or else the nearest to it.

    `deviations` has the output's shape, and says how many standard deviations each error is at least.
    """
    if not deviations.numel():
        return
    shape = tuple(deviations.shape) or (1,)
    squares = deviations.reshape(-1, shape[-1]).float().square()
    height, width = squares.shape

    def row_name(row: int) -> str:
        coordinate = [row // math.prod(shape[axis + 1 : -1]) % shape[axis] for axis in range(len(shape) - 1)]
        return str(coordinate[0] if len(coordinate) == 1 else coordinate or 0)

    def span(tile: int, extent: int) -> tuple[int, int]:
        return tile * TILE, min((tile + 1) * TILE, extent) - 1

    down, across = max(row_likeness, 1 / height), max(column_likeness, 1 / width)
    yield Region("the whole output", *_fullest(squares.mean(), down * across)[1:])
    row, *figures = _fullest(squares.mean(1), across)
    yield Region(f"row {row_name(row)}", *figures)
    column, *figures = _fullest(squares.mean(0), down)
    yield Region(f"column {column}", *figures)

    # Neighbouring rows, such as padding, may be equal when the others are not, so a tile's rows count as one sample.
    padded = functional.pad(squares, (0, -width % TILE, 0, -height % TILE))
    totals = padded.unflatten(1, (-1, TILE)).unflatten(0, (-1, TILE)).sum((1, 3))
    heights = (height - TILE * totals.new_tensor(range(len(totals)))).clamp(max=TILE)
    tile, *figures = _fullest(totals / heights[:, None] / min(width, TILE), max(across, 1 / TILE))
    top, bottom = span(tile // totals.shape[1], height)
    left, right = span(tile % totals.shape[1], width)
    yield Region(f"the tile of rows {row_name(top)} to {row_name(bottom)} and columns {left} to {right}", *figures)


def _fullest(mean_squares: Tensor, share: float) -> tuple[int, float, float]:
    """A region's index, size and limit. No one source of error makes up more than `share` of a region's variance.

    The limit is Laurent and Massart's bound on the tail of a weighted sum of squared normal variables.
    """
    limit = math.sqrt(1 + 2 * math.sqrt(_RARITY * share) + 2 * _RARITY * share)
    sizes = mean_squares.flatten().sqrt()
    over = (sizes > limit).nonzero()
    index = int(over[0] if len(over) else sizes.argmax())
    return index, float(sizes[index]), limit
