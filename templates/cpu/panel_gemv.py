"""The GEMV over panels, for a few rows: codes go from memory through the recipe straight into the dot products."""

from __future__ import annotations

from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.panels import QUAD, RUN
from garrison_dsl.plan.stages import PanelStage
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.cpu.dots import PanelKernel, Sums, run_of
from garrison_dsl.templates.declarations import Index
from garrison_dsl.templates.lanes import Groups, Panel
from garrison_dsl.templates.scope import Scope
from garrison_dsl.templates.tiles import Tile, for_each_tile

_MOST_CHAINS = 4  # so many vectors' sums are in flight, which hides an instruction's latency


def kernel(scope: Scope, stage: PanelStage, block: Index, tid: Index) -> None:
    for_each_tile(scope, stage, block, PanelGemv(scope, stage).compute)


class PanelGemv(PanelKernel):
    @T.inline
    def add_k_tile(self, tile: Tile, panel: Panel, k_tile: Index, totals: Buffer) -> None:
        start, span = panel.tile_start(k_tile), max(self.group_size, RUN)
        for row in T.serial(tile.rows):
            record = self.record(tile, k_tile, row)
            for strip in T.serial(self.vectors // self._width):
                for part in T.serial(K_TILE // span):
                    for within in tuple(range(0, span, self.group_size)):
                        self._add_group(panel, start, record, part * span, within, strip * self._width, totals, row)

    @property
    def _width(self) -> int:
        return min(self.vectors, _MOST_CHAINS)

    @T.inline
    def _add_group(
        self,
        panel: Panel,
        start: PrimExpr,
        record: PrimExpr,
        first_k: Index,
        within: int,
        first: Index,
        totals: Buffer,
        row: Index,
    ) -> None:
        """A group starts at `first_k + within`, of which the first is a multiple of a run. `first` is a vector."""
        sums, length = Sums(self, panel, self._width, self.group_size), min(self.group_size, RUN)
        groups = Groups(panel, self._width)
        piece = 2 * QUAD if panel.recipe.kind == "grid" else QUAD  # so that a row is gathered once
        for vector in T.unroll(self._width):
            groups.read(vector, start, first_k + within, (first + vector) * self.lanes.count)
        for turn in T.serial(self.group_size // length):
            run = first_k // RUN + turn
            if within == 0 and self.stage.panels.vectors.gemv_prefetches:
                self.prefetch(panel, start, run, K_TILE // RUN)
            for k in tuple(range(within, within + length, piece)):
                for vector in T.unroll(self._width):
                    registers = panel.registers(run_of(panel, start, run, first + vector), k, piece)
                    if not self.dot.sums_integers:
                        registers = [groups[vector].centred(each) for each in registers]
                    for step, b in list(enumerate(registers, k // self.dot.k)):
                        sums.add(vector, b, self.broadcast(record, (run * (RUN // self.dot.k) + step) * 4))
                        if (step + 1 - within // self.dot.k) % sums.steps == 0:
                            sums.widen(vector)
        at = self.records.scale_offset((first_k + within) // self.group_size)
        for vector in T.unroll(self._width):
            place = row, first + vector
            totals[place] = self.promoted(groups[vector], sums.sums[vector], totals[place], record, at)
