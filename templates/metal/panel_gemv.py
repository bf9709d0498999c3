"""The GEMV over panels, for a few rows. A threadgroup takes one panel, and its simdgroups take alternate K tiles.

A lane takes one run of four columns, so that each value of A that it loads meets four weights:

    lane:     0 ... 7   8 ... 15   16 ... 23   24 ... 31
    run:         0          1           2           3        columns lane % 8, + 8, + 16 and + 24
"""

from __future__ import annotations

from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.panels import PANEL, RUN
from garrison_dsl.plan.stages import PanelStage
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates import intrinsics as ops
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.declarations import Index, clear, divide, let, local
from garrison_dsl.templates.intrinsics import VALUE, intrinsic
from garrison_dsl.templates.lanes import Groups, Panel, matrix_of
from garrison_dsl.templates.metal.loads import HEADER, PIECE, Piece, load_run, loaded_run
from garrison_dsl.templates.scope import Scope
from garrison_dsl.templates.tiles import Tile, for_each_tile

_COLUMNS = K_TILE // RUN  # of a lane
_ACROSS = PANEL // _COLUMNS  # the lanes that share a run
add_across = intrinsic("add_across", VALUE, VALUE, result="float32")


def kernel(scope: Scope, stage: PanelStage, block: Index, tid: Index) -> None:
    for_each_tile(scope, stage, block, PanelGemv(scope, stage, tid).compute)


class PanelGemv:
    def __init__(self, scope: Scope, stage: PanelStage, tid: Index) -> None:
        scope.headers.append(HEADER)
        self.scope, self.stage, self.tid, self.height = scope, stage, tid, stage.tiling.block_m
        self.simdgroups, self.simdgroup = stage.threads // WARP, let("simdgroup", tid // WARP)
        self.run, self.column = let("run", tid % WARP // _ACROSS), let("first_column", tid % _ACROSS)
        self.shares = scope.shared("shares", (self.simdgroups * self.height * PANEL,), "float32")
        self.totals, self.partial = (local(name, (self.height * _COLUMNS,), "float32") for name in ("acc", "partial"))

    def compute(self, tile: Tile) -> None:
        matrix = matrix_of(tile, self.stage)
        sums = [self._sum(tile, number, matrix) for number in range(len(self.stage.products))]
        tile.store(self.tid // PANEL, self.tid % PANEL, sums)

    @T.inline
    def _sum(self, tile: Tile, number: int, matrix: Index) -> PrimExpr:
        """Thread `row * PANEL + column` gets the total of that output."""
        clear(self.totals)
        if matrix >= 0:
            panel = Panel(self.scope, self.stage, number, matrix, self.scope.count(tile.first_column // PANEL))
            for trip in T.serial(divide(panel.k_tiles + self.simdgroups - 1 - self.simdgroup, self.simdgroups)):
                self._add_run(tile, panel, trip * self.simdgroups + self.simdgroup)
        for output in T.unroll(self.height * _COLUMNS):
            share = add_across(add_across(self.totals[output], _ACROSS), 2 * _ACROSS)
            if self.run == 0:
                self.shares[self.simdgroup * self.height * PANEL + output * _ACROSS + self.column] = share
        ops.sync_block()
        total = T.alloc_var("float32", init=0)
        if self.tid < self.height * PANEL:
            for simdgroup in T.unroll(self.simdgroups):
                total += self.shares[simdgroup * self.height * PANEL + self.tid]
        ops.sync_block()
        return total

    @T.inline
    def _add_run(self, tile: Tile, panel: Panel, k_tile: Index) -> None:
        start, bits, length = panel.tile_start(k_tile), panel.recipe.bits, min(self.stage.panels.group_size, RUN)
        words, groups = local("words", (_COLUMNS * max(bits, 1),), "uint32"), Groups(panel, _COLUMNS)
        for j in T.unroll(_COLUMNS):
            load_run(panel, start, self.run, j * _ACROSS + self.column, words, j * bits)
        for first in tuple(range(0, RUN, length)):
            clear(self.partial)
            for j in T.unroll(_COLUMNS):
                groups.read(j, start, self.run * RUN + first, j * _ACROSS + self.column)
            for k in tuple(range(first, first + length, PIECE)):
                self._multiply(
                    tile, self._decoded(panel, groups, start, words, k), (k_tile * K_TILE + self.run * RUN + k) // PIECE
                )
            for output in T.unroll(self.height * _COLUMNS):
                if output // _COLUMNS < tile.rows:
                    self.totals[output] = groups[output % _COLUMNS].promoted(self.partial[output], self.totals[output])

    @T.inline
    def _decoded(self, panel: Panel, groups: Groups, start: PrimExpr, words: Buffer, k: int) -> Buffer:
        factors = local("factors", (_COLUMNS * PIECE,), "float32")
        for j in T.unroll(_COLUMNS):
            run = loaded_run(start, self.run, j * _ACROSS + self.column, words, j * panel.recipe.bits)
            for i, register in list(enumerate(panel.registers(run, k, PIECE))):
                factors[j * PIECE + i] = groups[j].factor(register)
        return factors

    @T.inline
    def _multiply(self, tile: Tile, factors: Buffer, piece: Index) -> None:
        for row in T.unroll(self.height):
            if row < tile.rows:
                a = [let("a", value) for value in Piece(tile, self.stage, row, piece).floats()]
                for j in T.unroll(_COLUMNS):
                    for i in tuple(range(PIECE)):
                        self.partial[row * _COLUMNS + j] += a[i] * factors[j * PIECE + i]
