"""The rows of a grouped GEMM. Each CTA builds a table of the groups in shared memory, so no other launch is needed.

Group 0 and the last group hold the rows that have no matrix.
"""

from __future__ import annotations

from typing import Any

from garrison_dsl.ir.expr import Expr, Segment, op
from garrison_dsl.ir.lowered import Slot
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan import work
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates import intrinsics as ops
from garrison_dsl.templates.compat import Buffer, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta, warp_uniform
from garrison_dsl.templates.cuda.rows import RowMap, TileRows
from garrison_dsl.templates.declarations import Index, divide, let, local


class GroupedRows(RowMap):
    def __init__(self, cta: Cta) -> None:
        super().__init__(cta)
        self.groups, self.block_m = self.matrices.groups, cta.tiling.block_m
        self.rows, self.start = cta.smem["group_rows"], cta.smem["group_start"]
        self.first_tile = cta.smem["group_first_tile"]
        self._fill_table()
        ops.sync_block()
        self.m_tiles = warp_uniform("m_tiles", self.first_tile[self.groups])

    def tile(self, m_tile: Index) -> TileRows:
        matrices, group = self.matrices, self._group_of_tile(m_tile)
        start, count = warp_uniform("start", self.start[group]), warp_uniform("count", self.rows[group])
        within = let("within", (m_tile - warp_uniform("first_tile", self.first_tile[group])) * self.block_m)
        has_matrix = let("has_matrix", T.And(group > 0, group <= min(matrices.count, self.groups - 2)))
        valid, matrix = let("valid", T.cast(has_matrix, "int32")), let("matrix", T.Select(has_matrix, group - 1, 0))
        fixed: dict[Expr, Expr] = {}
        if len(matrices.selectors) == 1:
            fixed[matrices.selectors[0]] = self.scope.below(matrix, matrices.count)
            fixed[simplify(matrices.selectors[0].holds)] = self.scope.symbol(valid, high=1)
        return TileRows(let("first_row", start + within), self._count(count - within), matrix, valid, fixed)

    def _fill_table(self) -> None:
        raise NotImplementedError

    @T.inline
    def _add_up(self, totals: Buffer, unit: int) -> None:
        """One warp lists where each group starts, counted in `unit` rows. Each lane takes a run of the groups."""
        run = -(-(self.groups + 1) // WARP)
        loop = T.unroll if run <= 16 else T.serial
        total = T.alloc_var("int32", init=0)
        for each in loop(run):
            total += (self.rows[T.min(self.cta.lane * run + each, self.groups)] + (unit - 1)) // unit
        total = ptx.warp_prefix_sum(total) - total
        for each in loop(run):
            group = self.cta.lane * run + each
            count = self.rows[T.min(group, self.groups)]
            if group <= self.groups:
                totals[group] = total
            total += (count + (unit - 1)) // unit

    def _group_of_tile(self, m_tile: Index) -> Index:
        """The last group that starts at or before a tile. A warp probes 32 places at a time."""
        group = 0
        for power in reversed(range(0, (self.groups - 1).bit_length(), 5)):
            probe = let("probe", group + self.cta.lane * (1 << power))
            first = let("probed", self.first_tile[T.min(probe, self.groups)])
            passed = let("passed", ptx.vote_popc(T.And(probe < self.groups, first <= m_tile)))
            group = let("group", group + (passed - 1) * (1 << power))
        return group


class RaggedRows(GroupedRows):
    """The rows are in order already, and a tensor of offsets says where each group starts."""

    @T.inline
    def _fill_table(self) -> None:
        for trip in T.serial(-(-(self.groups + 1) // self.stage.threads)):
            group = trip * self.stage.threads + self.cta.tid
            if group <= self.groups:
                start = self._offset(group)
                self.start[group] = start
                self.rows[group] = T.max(self._offset(group + 1) - start, 0)
        ops.sync_block()
        if self.cta.warp == 0:
            self._add_up(self.first_tile, self.block_m)

    def _offset(self, group: Index) -> Index:
        """Where a group starts. Clamping keeps bad offsets from reaching outside the rows."""
        segment, last = self.matrices.selectors[0].value, self.matrices.segments
        assert isinstance(segment, Segment)
        element, number = (
            self.scope.tensors[segment.offsets].format.paths[""].field.type,
            self.scope.symbol(group, last + 3),
        )
        stored = op("clamp", Slot(segment.offsets, "", element, (op("clamp", number - 1, 0, last),)), 0, work.ROWS)
        inner = op("where", op(">", number, last + 1), work.ROWS, stored)
        return self.scope.evaluate(op("where", op("==", number, 0), 0, inner), "int32")


class GatheredRows(GroupedRows):
    """Each row names its matrix. A CTA sorts the rows of the matrices that it meets, as every other CTA would.

    Between them the CTAs sort all rows, and the first stores the counts. A later GEMM can then read both.
    """

    is_permuted = True

    def __init__(self, cta: Cta) -> None:
        self.batch, self.warp_totals = work.sort_batch(cta.tiling), cta.smem["warp_totals"]
        self.trips, self.sorted = cta.scope.size(work.SORT_TRIPS), cta.scope.tensor(work.SORTED_ROWS)
        super().__init__(cta)
        self.empty_tiles = warp_uniform("empty_tiles", self.first_tile[1])

    def row(self, rows: TileRows, offset: Index) -> Index:
        position = rows.first + T.min(offset, rows.count - 1)
        return let("row", ptx.ld_global_coherent(self.sorted, position))

    @T.inline
    def prepare_tiles(self, has_whole_tiles: Any, begin: Index, end: Index, per_m_tile: int) -> None:
        if self.trips > 0:
            first = self.empty_tiles + divide(begin, per_m_tile)
            stop = T.Select(begin < end, self.empty_tiles + divide(end - 1, per_m_tile) + 1, first)
            m_tile = T.alloc_var("int32", init=T.Select(has_whole_tiles, 0, first))
            while m_tile < stop:
                group = self._group_of_tile(let("sorted_tile", m_tile))
                m_tile = T.max(warp_uniform("end_tile", self.first_tile[group + 1]), first)
                self._list_rows(group)

    @T.inline
    def _fill_table(self) -> None:
        for trip in T.serial(-(-(self.groups + 1) // self.stage.threads)):
            group = trip * self.stage.threads + self.cta.tid
            if group <= self.groups:
                self.rows[group] = 0
                if self.trips == 0:
                    self.rows[group] = ptx.ld_global_coherent(self.sorted, self.total + group)
        ops.sync_block()
        for trip in T.serial(self.trips):
            first_row, groups = self._read_groups(trip)
            if first_row < self.total:
                for each in T.unroll(self.batch):
                    if groups[each] >= 0:
                        ptx.red_shared_inc(self.rows[groups[each]])
        ops.sync_block()
        if self.cta.warp == 0:
            self._add_up(self.first_tile, self.block_m)
        if self.cta.warp == 1:
            self._add_up(self.start, 1)
        if self.cta.warp == 2 and self.cta.block == 0 and self.trips > 0:
            for trip in T.serial(-(-(self.groups + 1) // WARP)):
                group = T.min(trip * WARP + self.cta.lane, self.groups)
                ops.st_global[32](self.sorted, self.total + group, self.rows[group])

    @T.inline
    def _read_groups(self, trip: Index) -> tuple[Index, Buffer]:
        """A warp's first row and its lanes' groups, in a batch that hides the reads' latency. Past the end, -1."""
        first_row = (trip * (self.stage.threads // WARP) + self.cta.warp) * (self.batch * WARP)
        groups = local("groups", (self.batch,), "int32")
        if first_row < self.total:
            for each in T.unroll(self.batch):
                row = first_row + each * WARP + self.cta.lane
                valid, matrix = self._choice(self._axes_at(let("read_row", T.min(row, self.total - 1))))
                group = self.scope.evaluate(op("where", valid, matrix + 1, 0), "int32")
                groups[each] = T.Select(row < self.total, group, -1)
        return first_row, groups

    @T.inline
    def _list_rows(self, group: Index) -> None:
        listed = T.alloc_var("int32", init=self.start[group])
        for trip in T.serial(self.trips):
            first_row, groups = self._read_groups(trip)
            count = T.alloc_var("int32", init=0)
            if first_row < self.total:
                for each in T.unroll(self.batch):
                    count += T.cast(groups[each] == group, "int32")
            before, in_all = self._count_before(count)
            place = T.alloc_var("int32", init=listed + before)
            listed += in_all
            if first_row < self.total:
                for each in T.unroll(self.batch):
                    if groups[each] == group:
                        ops.st_global[32](self.sorted, place, first_row + each * WARP + self.cta.lane)
                        place += 1
            ops.sync_block()

    @T.inline
    def _count_before(self, count: Index) -> tuple[Index, Index]:
        """The total of `count` over the lower threads of the CTA, and over all of them."""
        lane, warps = self.cta.lane, self.stage.threads // WARP
        in_warp = ptx.warp_prefix_sum(count)
        if lane == WARP - 1:
            self.warp_totals[self.cta.warp] = in_warp
        ops.sync_block()
        stored = self.warp_totals[T.min(lane, warps - 1)]
        of_warp = T.Select(lane < warps, stored, 0)
        up_to_warp = ptx.warp_prefix_sum(of_warp)
        in_all = ptx.shfl_sync(up_to_warp, WARP - 1)
        before = ptx.shfl_sync(up_to_warp - of_warp, self.cta.warp) + in_warp - count
        return before, in_all
