"""The GEMM that sums across panels, as an input gradient does. Lanes lie along the sum, as in the general kernel."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.panels import PANEL, RUN, SMALLEST_GROUP
from garrison_dsl.plan.stages import PanelStage, Product
from garrison_dsl.templates.compat import Buffer, T
from garrison_dsl.templates.cpu.dots import include_vectors, run_of, store_lanes
from garrison_dsl.templates.cpu.gemm import DOT_COLUMNS, CpuGemm
from garrison_dsl.templates.declarations import Index
from garrison_dsl.templates.lanes import Panel, matrix_of
from garrison_dsl.templates.scope import Scope
from garrison_dsl.templates.tiles import Tile, for_each_tile


def kernel(scope: Scope, stage: PanelStage, block: Index, tid: Index) -> None:
    for_each_tile(scope, stage, block, TransposedGemm(scope, stage).compute)


class TransposedGemm(CpuGemm):
    """An output tile is one packed tile wide."""

    def __init__(self, scope: Scope, stage: PanelStage) -> None:
        super().__init__(scope, stage, decoded_columns=SMALLEST_GROUP)
        self.panel_stage, self.lanes = stage, stage.panels.vectors.lanes
        include_vectors(scope, self.lanes)

    @T.inline
    def multiply_columns(self, tile: Tile, product: Product, acc: Buffer, first: Expr, length: int) -> None:
        matrix = T.max(matrix_of(tile, self.panel_stage), 0)  # the epilogue discards the sums of rows that name none
        for run in T.serial(K_TILE // RUN):
            for part in tuple(range(0, RUN, SMALLEST_GROUP)):
                for number in T.serial(-(-length // PANEL)):
                    panel = Panel(self.scope, self.panel_stage, 0, matrix, self.scope.count(first // PANEL) + number)
                    self._decode(panel, self.scope.count(tile.first_column // K_TILE), run, part, number * PANEL)
                for line in T.serial(0, SMALLEST_GROUP, DOT_COLUMNS):
                    self.add_dots(tile, acc, run * RUN + part + line, line, length)

    @T.inline
    def _decode(self, panel: Panel, k_tile: Index, run: Index, part: int, first: Index) -> None:
        start = panel.tile_start(k_tile)
        for vector in T.serial(PANEL // self.lanes):
            group = panel.group(start, run * RUN + part, vector * self.lanes)
            registers = panel.registers(run_of(panel, start, run, vector), part, SMALLEST_GROUP)
            for line, register in list(enumerate(registers)):
                store_lanes(self.b_lines[line, first + vector * self.lanes], group.decoded(register))
