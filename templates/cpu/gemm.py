"""Decode panels to float32, then take dot products eight lanes at a time. The launcher runs tiles in parallel."""

from __future__ import annotations

from functools import partial

from garrison_dsl.ir.expr import Expr, Int, constant, op
from garrison_dsl.plan.stages import GemmStage, Product
from garrison_dsl.templates.compat import Buffer, T
from garrison_dsl.templates.cpu.panels import Line
from garrison_dsl.templates.declarations import Index, divide, local
from garrison_dsl.templates.intrinsics import VALUE, Ref, intrinsic
from garrison_dsl.templates.scope import Scope
from garrison_dsl.templates.tiles import Tile, for_each_tile

PANEL_COLUMNS, PANEL_ROWS = 4, 3  # twelve vectors of accumulators leave AVX2 four registers for operands
_FLOATS = Ref("local", "float32")
_DOTS = {rows: intrinsic(f"dot_{rows}x4", _FLOATS, VALUE, _FLOATS, _FLOATS, VALUE, VALUE) for rows in (1, PANEL_ROWS)}


def kernel(scope: Scope, stage: GemmStage, block: Index, tid: Index) -> None:
    for_each_tile(scope, stage, block, CpuGemm(scope, stage).compute)


class CpuGemm:
    def __init__(self, scope: Scope, stage: GemmStage) -> None:
        self.scope, self.stage, self.tiling = scope, stage, stage.tiling
        block_m, block_n, block_k = stage.tiling.block_m, stage.tiling.block_n, stage.tiling.block_k
        self.a_panel = local("a_panel", (block_m, block_k), "float32")
        self.b_panel = local("b_panel", (PANEL_COLUMNS, block_k), "float32")
        self.accs = [local(f"acc{number}", (block_m, block_n), "float32") for number in range(len(stage.products))]

    @T.inline
    def compute(self, tile: Tile) -> None:
        block_n, block_k = self.tiling.block_n, self.tiling.block_k
        for product, acc in list(zip(self.stage.products, self.accs)):
            for row in T.serial(tile.rows):
                for offset in T.serial(block_n):
                    acc[row, offset] = T.float32(0)
            whole, rest = divmod(constant(product.k.extent), block_k)
            if whole > 0:
                for k_tile in T.serial(whole):
                    self._multiply(tile, product, acc, self.scope.below(k_tile, whole) * block_k, block_k)
            if rest > 0:
                self._multiply(tile, product, acc, Int(whole * block_k), rest)
        for row in T.serial(tile.rows):
            for offset in T.serial(block_n):
                tile.store(row, offset, [acc[row, offset] for acc in self.accs])

    @T.inline
    def _multiply(self, tile: Tile, product: Product, acc: Buffer, first: Expr, length: int) -> None:
        """Adds the products of `length` positions along K, from `first` on."""
        scope, block_n, block_k = self.scope, self.tiling.block_n, self.tiling.block_k
        for row in T.serial(tile.rows):
            Line(scope, product.k, product.a, partial(tile.a, product, tile.row(row)), first, length).decode(
                self.a_panel, row
            )
        columns = op("min", self.stage.column.extent - tile.first_column, block_n)
        for group in T.serial(scope.count(op("cdiv", columns, PANEL_COLUMNS))):
            for j in T.serial(PANEL_COLUMNS):
                value = partial(tile.b, product, tile.column(group * PANEL_COLUMNS + j))
                Line(scope, product.k, product.b, value, first, length).decode(self.b_panel, j)
            row_blocks = divide(tile.rows, PANEL_ROWS)
            for row_block in T.serial(row_blocks):
                top = row_block * PANEL_ROWS
                _DOTS[PANEL_ROWS](
                    acc[top, group * PANEL_COLUMNS], block_n, self.a_panel[top, 0], self.b_panel[0, 0], block_k, length
                )
            for row in T.serial(row_blocks * PANEL_ROWS, tile.rows):
                _DOTS[1](
                    acc[row, group * PANEL_COLUMNS], block_n, self.a_panel[row, 0], self.b_panel[0, 0], block_k, length
                )
