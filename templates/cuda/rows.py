"""From an M tile to its rows of A and its matrix of B."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from garrison_dsl.ir.addresses import flat_index, split_index
from garrison_dsl.ir.expr import Expr, op, product, substitute
from garrison_dsl.plan import work
from garrison_dsl.templates.compat import T
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.declarations import Index, divide, let


@dataclass(frozen=True)
class TileRows:
    first: Index  # a position among the rows, which are sorted by matrix if they are gathered
    count: Index
    matrix: Index = 0
    valid: Index = 1  # 0 where the rows have no matrix, so that their sums are zero
    fixed: dict[Expr, Expr] = field(default_factory=dict)  # what is the same for all of the tile's rows


class RowMap:
    """Every thread of the CTA constructs it, before the roles part."""

    m_tiles: Index
    empty_tiles: Index = 0
    is_permuted = False  # whether a tile's rows lie apart in A and in the output

    def __init__(self, cta: Cta) -> None:
        self.cta, self.scope, self.stage, self.matrices = cta, cta.scope, cta.stage, cta.stage.matrices
        self.extents = [axis.extent for axis in cta.stage.rows]
        self.total, self.height = cta.scope.size(work.ROWS), cta.scope.size(work.TILE_ROWS)

    def tile(self, m_tile: Index) -> TileRows:
        raise NotImplementedError

    def prepare_tiles(self, has_whole_tiles: Any, begin: Index, end: Index, per_m_tile: int) -> None:
        """Told what work this CTA has: any whole tiles, and some of the K tiles that follow those."""

    def row(self, rows: TileRows, offset: Index) -> Index:
        """The row at an offset into the tile. It stops at the tile's last row."""
        return let("row", rows.first + T.min(offset, rows.count - 1))

    def places(self, rows: TileRows, row: Index | Expr) -> dict[Expr, Expr]:
        """What the row axes are in a row."""
        return {**self._axes_at(row), **rows.fixed}

    def _axes_at(self, row: Index | Expr) -> dict[Expr, Expr]:
        return dict(zip(self.stage.rows, split_index(self.scope.below(row, self.stage.m), self.extents)))

    def _count(self, remaining: Index) -> Index:
        return let("row_count", T.min(remaining, self.height))

    def _choice(self, places: dict[Expr, Expr]) -> tuple[Expr, Expr]:
        """Whether these rows have a matrix, and which."""
        selectors = self.matrices.selectors
        matrix = flat_index([selector.value for selector in selectors], [selector.size for selector in selectors])
        return substitute(product(*(selector.holds for selector in selectors)), places), substitute(matrix, places)


class DenseRows(RowMap):
    """All rows meet one matrix, or each batch has its own."""

    def __init__(self, cta: Cta) -> None:
        super().__init__(cta)
        self.m_tiles = cta.scope.size(work.M_TILES)

    def tile(self, m_tile: Index) -> TileRows:
        scope, batch_axes = self.scope, self.stage.rows[: self.matrices.batch_axes]
        if not batch_axes:
            first = let("first_row", m_tile * self.height)
            return TileRows(first, self._count(self.total - first))
        per_batch, batch_rows = scope.size(work.BATCH_TILES), scope.size(work.BATCH_ROWS)
        batch = let("batch", divide(m_tile, per_batch))
        within = let("within", (m_tile - batch * per_batch) * self.height)
        fixed: dict[Expr, Expr] = dict(
            zip(batch_axes, split_index(scope.symbol(batch), self.extents[: len(batch_axes)]))
        )
        holds, chosen = self._choice(fixed)
        valid, matrix = scope.evaluate_all([holds, op("where", holds, chosen, 0)], "int32")
        first, count = let("first_row", batch * batch_rows + within), self._count(batch_rows - within)
        return TileRows(first, count, let("matrix", matrix), let("valid", valid), fixed)
