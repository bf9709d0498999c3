"""The persistent tile scheduler: which K tiles of which output tiles a CTA computes. `plan/work.py` has the picture.

A CTA goes through its stream-K share from the last tile to the first, so that it sends its partial accumulators
before it waits for any.

L2 serves reads of the same rows of A together if they come at the same time. Work units that start or end a tile keep
pace by themselves. One from the middle starts at a multiple of the share and wraps round, so that it keeps pace too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from garrison_dsl.ir.expr import constant, op
from garrison_dsl.plan import work
from garrison_dsl.templates.compat import T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta, warp_uniform
from garrison_dsl.templates.cuda.rows import RowMap, TileRows
from garrison_dsl.templates.declarations import Index, divide, let, modulo, variable


@dataclass(frozen=True)
class WorkUnit:
    """Some K tiles of one output tile."""

    tile: Index
    n_tile: Index
    rows: TileRows
    first_k_tile: Index
    k_tiles: Index
    skipped: Index | None  # K tiles at its start that are left for last

    def k_tile(self, number: Index) -> Index:
        """The K tile that is taken after `number` others."""
        if self.skipped is None:
            return self.first_k_tile + number
        turned = let("turned", number + self.skipped)
        return self.first_k_tile + T.Select(turned < self.k_tiles, turned, turned - self.k_tiles)


class TileScheduler:
    def __init__(self, cta: Cta, row_map: RowMap) -> None:
        stage, scope = cta.stage, cta.scope
        self.cta, self.row_map = cta, row_map
        self.cluster, (m_tiles, n_tiles) = stage.tiling.cluster, work.cluster_tiles(stage)
        self.k_tiles, self.n_tiles = scope.index(stage.k_tiles), constant(n_tiles)
        self.m_tiles = let("m_tiles", scope.index(scope.at(m_tiles, {work.M_TILES: row_map.m_tiles})))
        self.block = let("cluster", cta.block // self.cluster)  # from here on, a cluster counts as one CTA
        self.group = work.rasterization_group(stage.tiling, row_map.is_permuted)
        # With few rows, keeping pace gains nothing; in a grouped GEMM, too few CTAs read the same rows.
        self.keeps_pace = self.group > 1 and not stage.matrices.groups
        sizes: dict[Any, Index] = {work.M_TILES: row_map.m_tiles, work.EMPTY_TILES: row_map.empty_tiles}
        for size, value in work.partition(stage).items():
            on_device = stage.matrices.groups > 0
            sizes[size] = let(size.name[1:], scope.count(scope.at(value, sizes))) if on_device else scope.size(size)
        self.grid, self.whole_tiles = scope.size(work.GRID) // self.cluster, sizes[work.WHOLE_TILES]
        self.share = sizes[work.SHARE]
        self._fraction, self._granule, self._granules = sizes[work.FRACTION], sizes[work.GRANULE], sizes[work.GRANULES]
        self.begin, self.end = let("begin", self.start_of(self.block)), let("end", self.start_of(self.block + 1))
        row_map.prepare_tiles(self.block < self.whole_tiles, self.begin, self.end, self.k_tiles * self.n_tiles)

    def start_of(self, block: Index) -> Index:
        """The longer shares are spread evenly, so that none crosses a tile's end if each tile has as many CTAs."""
        return T.min(block * self.share + block * self._fraction // work.FRACTION_ONE, self._granules) * self._granule

    def units(self) -> WorkUnits:
        return WorkUnits(self)

    @T.inline
    def first_peer(self, unit: WorkUnit) -> Index:
        """The CTA that has the first K tile of an output tile that this CTA does not start."""
        tile_start = (unit.tile - self.whole_tiles) * self.k_tiles
        first_peer = T.alloc_var("int32", init=self.block)
        peer_start = T.alloc_var("int32", init=self.begin)
        while peer_start > tile_start:
            first_peer -= 1
            peer_start = self.start_of(first_peer)
        return first_peer

    def place(self, tile: Index) -> tuple[Index, Index]:
        """This CTA's M tile and N tile. The M tile may lie past the last, and then has no rows."""
        (m_tile, n_tile), tiling = self._place_of_cluster(tile), self.cta.tiling
        if tiling.cluster_m > 1:
            m_tile = let("own_m_tile", m_tile * tiling.cluster_m + self.cta.rank)
        if tiling.cluster_n > 1:
            n_tile = let("own_n_tile", n_tile * tiling.cluster_n + self.cta.rank)
        return m_tile, n_tile

    def _place_of_cluster(self, tile: Index) -> tuple[Index, Index]:
        """Tiles run down a rasterization group of M tiles first, and then across."""
        per_group = self.group * self.n_tiles
        top, within = let("top", divide(tile, per_group) * self.group), let("within", modulo(tile, per_group))
        if self.group == 1:
            return top, within
        height = let("height", T.min(self.m_tiles - top, self.group))
        n_tile = let("n_tile", divide(within, height))
        return let("m_tile", top + within - n_tile * height), n_tile

    def unit(self, tile: Index, n_tile: Index, rows: TileRows, first: Index, count: Index) -> WorkUnit:
        """A sum over a segment is never divided, and its segment says which K tiles it has."""
        scope, depth = self.cta.scope, self.cta.tiling.k_tile
        if (span := self.cta.stage.products[0].span) is None:
            return WorkUnit(tile, n_tile, rows, first, count, self._skipped(first, count))
        bounds = span.begin // depth, op("cdiv", op("max", span.end - span.begin, 0), depth)
        first, count = (
            warp_uniform("span", each)
            for each in scope.evaluate_all((scope.at(each, rows.fixed) for each in bounds), "int32")
        )
        return WorkUnit(tile, n_tile, rows, first, count, None)

    def _skipped(self, first: Index, count: Index) -> Index | None:
        if not self.keeps_pace:
            return None
        pace = let("pace", T.max(self.share, 1))
        return let("skipped", T.Select(first + count < self.k_tiles, pace - 1 - modulo(first + pace - 1, pace), 0))


class WorkUnits:
    """One role's way through the CTA's work: first its whole tiles, then its share."""

    def __init__(self, scheduler: TileScheduler) -> None:
        self.scheduler = scheduler
        self._tile, self._cursor = variable("next_tile", scheduler.block), variable("cursor", scheduler.end)

    def remain(self) -> Any:
        return T.Or(self._tile[0] < self.scheduler.whole_tiles, self._cursor[0] > self.scheduler.begin)

    @T.inline
    def next(self) -> WorkUnit:
        scheduler, k_tiles = self.scheduler, self.scheduler.k_tiles
        turn = self._tile[0]
        stop = self._cursor[0]
        start = T.max(scheduler.begin, divide(T.max(stop - 1, 0), k_tiles) * k_tiles)
        is_whole = turn < scheduler.whole_tiles
        tile = T.Select(is_whole, turn, scheduler.whole_tiles + divide(start, k_tiles))
        first_k_tile = T.Select(is_whole, 0, modulo(start, k_tiles))
        count = T.Select(is_whole, k_tiles, stop - start)
        self._tile[0] = T.Select(is_whole, turn + scheduler.grid, turn)
        self._cursor[0] = T.Select(is_whole, stop, start)
        m_tile, n_tile = scheduler.place(tile)
        rows = scheduler.row_map.tile(m_tile)
        return scheduler.unit(tile, n_tile, rows, first_k_tile, count)

    def finish(self) -> None:
        """Without a warp barrier, ptxas takes the loop for divergent and keeps addresses out of uniform registers."""
        ptx.bar_warp_sync()
