"""The GEMM over panels. Its tiles and matrices are in A's own type if that has 16 bits, and its sums in float32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.panels import PANEL, RUN, SMALLEST_GROUP
from garrison_dsl.plan.stages import PanelStage
from garrison_dsl.templates.compat import PrimExpr, T
from garrison_dsl.templates.declarations import Index, let, local
from garrison_dsl.templates.intrinsics import VALUE, Ref, intrinsic
from garrison_dsl.templates.lanes import Lanes, Panel, matrix_of
from garrison_dsl.templates.metal.loads import HEADER, PIECE, Piece, load_run, loaded_run
from garrison_dsl.templates.metal.simdgroup import SimdgroupGemm
from garrison_dsl.templates.scope import Scope
from garrison_dsl.templates.tiles import Tile, for_each_tile

st_tile_word = intrinsic("st_tile_word", Ref("shared", "float32"), VALUE)


def kernel(scope: Scope, stage: PanelStage, block: Index, tid: Index) -> None:
    for_each_tile(scope, stage, block, PanelGemm(scope, stage, tid).compute)


class PanelGemm(SimdgroupGemm):
    """A thread decodes one run of one column for each step along K."""

    def __init__(self, scope: Scope, stage: PanelStage, tid: Index) -> None:
        scope.headers.append(HEADER)
        super().__init__(scope, stage, tid, stage.panels.gemm_dot.b_type)
        self.scope, self.panel_stage, self.b_in_columns = scope, stage, not stage.panels.transposed
        assert stage.threads * RUN == stage.tiling.block_n**2 == stage.tiling.block_k**2

    def decoder(self, tile: Tile, number: int) -> Callable[[Index], None]:
        """Rows that name no matrix meet the first, and the epilogue discards their sums."""
        return partial(self._decode_step, tile, number, let("matrix", T.max(matrix_of(tile, self.panel_stage), 0)))

    @T.inline
    def _decode_step(self, tile: Tile, product: int, matrix: Index, step: Index) -> None:
        block_m, block_n, block_k = self.tiling.block_m, self.tiling.block_n, self.tiling.block_k
        per_line = block_k // PIECE
        for trip in T.unroll(block_m * per_line // self.tiling.threads):
            item = trip * self.tiling.threads + self.tid
            line, number = item // per_line, item % per_line
            piece = Piece(tile, self.panel_stage, T.min(line, tile.rows - 1), step * per_line + number)
            self._put(line, number * PIECE, self._words_of(piece))
        corner = self.scope.count(tile.first_column), step * block_k
        across, along = corner if self.b_in_columns else corner[::-1]
        line, column, first = self.tid % block_n, self.tid % PANEL, self.tid // block_n * RUN
        last = self.panel_stage.panels.packings[product].shape[1] - 1
        panel = Panel(self.scope, self.panel_stage, product, matrix, T.min((across + line) // PANEL, last))
        k, start = let("k", along % K_TILE + first), panel.tile_start(along // K_TILE)
        words = local("words", (max(panel.recipe.bits, 1),), "uint32")
        load_run(panel, start, k // RUN, column, words, 0)
        run = loaded_run(start, k // RUN, column, words, 0)
        for part in tuple(range(0, RUN, SMALLEST_GROUP)):
            group = panel.group(start, k + part, column)
            values = [group.decoded(each) for each in panel.registers(run, part, SMALLEST_GROUP)]
            self._put(block_m + line, first + part, self._in_carrier(values))

    def _words_of(self, piece: Piece) -> list[PrimExpr]:
        if piece.is_dense:
            words = piece.words()
            return [words[index] for index in range(PIECE // self.per_word)]
        return self._in_carrier(piece.floats())

    def _in_carrier(self, values: list[PrimExpr]) -> list[PrimExpr]:
        return (
            Lanes(1).pairs(self.carrier, values)
            if self.per_word == 2
            else [Lanes(1).word("as_bits", each) for each in values]
        )

    def _put(self, line: Index, k: Index, words: list[PrimExpr]) -> None:
        first = let("first", (line * self.pitch + k) // self.per_word)
        for index, word in enumerate(words):
            st_tile_word(self.tiles[first + index], word)
