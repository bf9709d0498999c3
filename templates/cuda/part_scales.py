"""The scales by which an unswapped kernel promotes its partial accumulators."""

from __future__ import annotations

import math
from dataclasses import dataclass

from garrison_dsl.ir.simplify import group_size
from garrison_dsl.plan.packing import PACKED_ROWS, WARP_ROWS
from garrison_dsl.templates.compat import PrimExpr, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.b_words import BWords, Place
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.declarations import Index, let, local

Factors = dict[tuple[int, int], list[PrimExpr]]  # by a thread's row, and by its column in a part


@dataclass(frozen=True)
class Part:
    """What is multiplied between two promotions: some columns of one MMA tile, over one run along K."""

    run: int
    product: int
    tile: int
    first_column: int
    width: int


class PartScales:
    """A's scales, and those that whole blocks of B's columns share, are few. A K tile's are read at once."""

    def __init__(self, cta: Cta, unit: WorkUnit, parts: list[Part]) -> None:
        self.cta, self.stage, self.unit, self.parts, self.words = cta, cta.stage, unit, parts, BWords(cta)
        self.of_a = list(dict.fromkeys(key for part in parts for row in (0, 1) for key in self._of_row(part, row)))
        columns = ((part, first) for part in parts for first in range(0, part.width, 8))
        self.of_b = list(dict.fromkeys(key for part, first in columns for key in self._of_block(part, first)))
        if self.of_a or self.of_b:
            self.held = local("shared_scales", (len(self.of_a) + len(self.of_b),), "float32")

    def fence(self) -> None:
        """Keeps a bulk copy from overtaking the reads of columns' scales. The others were read a whole part ago."""
        if self.stage.packings and any(recipe.scales and not recipe.shares_scales for recipe in self.stage.recipes):
            ptx.fence_proxy_async()

    @T.inline
    def read_shared(self, stage: Index, entry: Index) -> None:
        """What was packed lies in the stage, and the rest in an entry of the ring."""
        cta = self.cta
        for number, (group, tile, row) in list(enumerate(self.of_a)):
            place = cta.tile_start(tile) + cta.warp_in_group * WARP_ROWS + cta.lane // 4 + row * 8
            self.held[number] = cta.smem["a_scales"][entry, group, place]
        for number, (run, product, first) in list(enumerate(self.of_b, len(self.of_a))):
            self.held[number] = self._read_block(stage if self.stage.packings else entry, run, product, first)

    def shared_factors(self) -> dict[Part, Factors]:
        """What `read_shared` has read, with each of A's scales and B's combined once."""
        combined: dict[tuple[int, ...], list[PrimExpr]] = {(): []}
        factors = {part: Factors() for part in self.parts}
        for part in self.parts:
            for row, column in ((row, column) for row in (0, 1) for column in range(part.width // 4)):
                of_b = (len(self.of_a) + self.of_b.index(key) for key in self._of_block(part, column // 2 * 8))
                if (numbers := (*map(self.of_a.index, self._of_row(part, row)), *of_b)) not in combined:
                    first, *others = (self.held[number] for number in numbers)
                    combined[numbers] = [let("scale", math.prod(others, start=first))]
                factors[part][row, column] = combined[numbers]
        return factors

    def with_columns(self, factors: Factors, stage: Index, entry: Index, part: Part) -> Factors:
        """Adds the scales that each column has for itself, which are read now."""
        recipe = self.stage.recipes[part.product]
        if not recipe.scales or recipe.shares_scales:
            return factors
        firsts, source = (
            range(part.first_column, part.first_column + part.width, WARP_ROWS),
            stage if self.stage.packings else entry,
        )
        reads = (
            self.words.put_in_twice(recipe.scales[part.run], self.unit, source, part.product, self._place(first))
            for first in firsts
        )
        scales = [let("b_scale", each) for read in reads for each in self.cta.scope.evaluate_all(read, "float32")]
        return {(row, column): [scales[column], *others] for (row, column), others in factors.items()}

    def _of_row(self, part: Part, row: int) -> list[tuple[int, int, int]]:
        scales = self.stage.a.scales
        return [(part.run * self.stage.run_length // scales.group_size, part.tile, row)] if scales else []

    def _of_block(self, part: Part, column: int) -> list[tuple[int, int, int]]:
        recipe = self.stage.recipes[part.product]
        if not recipe.scales or not recipe.shares_scales:
            return []
        sizes = (group_size(field.code, recipe.coordinates.row) for field in recipe.group_fields)
        span = math.gcd(self.stage.tiling.block_n, *sizes)
        return [(part.run, part.product, (part.first_column + column) // span * span)]

    def _read_block(self, source: Index, run: int, product: int, first: int) -> PrimExpr:
        scale = self.stage.recipes[product].scales[run][:1]
        return self.cta.scope.evaluate(
            self.words.put_in(scale, self.unit, source, product, self._place(first))[0], "float32"
        )

    def _place(self, first: int) -> Place:
        """The lane that has a thread's two columns among the eight from `first` on, which is a multiple of 16."""
        (tile, within), tiles = divmod(first, PACKED_ROWS), self.stage.tiling.block_n // PACKED_ROWS
        return Place(tile, self.unit.n_tile * tiles + tile, within // WARP_ROWS, self.cta.lane % 4 * 4)
