"""What the CPU's GEMV and GEMM over panels share: the dot products, their promotion to float32, and the epilogue."""

from __future__ import annotations

from garrison_dsl.ir.expr import op
from garrison_dsl.plan.panels import CONVERTED_A, PANEL
from garrison_dsl.plan.stages import PanelStage
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.declarations import Index, let, local
from garrison_dsl.templates.intrinsics import VALUE, Ref, function, intrinsic
from garrison_dsl.templates.lanes import Group, Lanes, Panel, Run, matrix_of
from garrison_dsl.templates.scope import Scope
from garrison_dsl.templates.tiles import Tile

_FLOATS = Ref("local", "float32")
_PREFETCHED_BYTES, _CACHE_LINE = 4096, 64
prefetch_line = intrinsic("prefetch", VALUE, VALUE, VALUE)
store_lanes = intrinsic("lane_st_local", _FLOATS, VALUE)


def include_vectors(scope: Scope, lanes: int) -> None:
    scope.definitions += [f"#define GQ_LANES {lanes}", '#include "garrison/vectors.h"']


def run_of(panel: Panel, start: PrimExpr, run: Index, vector: Index) -> Run:
    """For a vector of columns. Each word is loaded where it is used."""
    column = vector * panel.lanes.count

    def word(index: int) -> PrimExpr:
        return panel.lanes.word("ld_uint32", panel.tensor, start, panel.packing.word_offset(run, column, index))

    return Run(start, run, column, word)


class PanelKernel:
    """An output tile is one panel wide. A subclass adds one product's K tile to `totals[row, vector]`."""

    def __init__(self, scope: Scope, stage: PanelStage, spare_rows: int = 0) -> None:
        self.scope, self.stage, self.lanes = scope, stage, Lanes(stage.panels.vectors.lanes)
        self.dot, self.group_size = stage.panels.dot_of(stage.tiling), stage.panels.group_size
        self.records, self.vectors = stage.panels.records_of(stage.tiling), PANEL // self.lanes.count
        self.operand_dtype = self.lanes.floats if self.dot.k == 1 else self.lanes.words
        self.spare_rows = spare_rows
        shape = (stage.tiling.block_m + spare_rows, self.vectors)
        self.totals = [local(f"acc{number}", shape, self.lanes.floats) for number in range(len(stage.products))]
        include_vectors(scope, self.lanes.count)

    def add_k_tile(self, tile: Tile, panel: Panel, k_tile: Index, totals: Buffer) -> None:
        raise NotImplementedError

    @T.inline
    def compute(self, tile: Tile) -> None:
        matrix = matrix_of(tile, self.stage)
        for number, totals in list(enumerate(self.totals)):
            for row in T.serial(tile.rows + self.spare_rows):
                for vector in T.unroll(self.vectors):
                    totals[row, vector] = self.lanes.real("constant", 0)
            if matrix >= 0:
                panel = Panel(self.scope, self.stage, number, matrix, self.scope.count(tile.first_column // PANEL))
                for k_tile in T.serial(panel.k_tiles):
                    self.add_k_tile(tile, panel, k_tile, totals)
        self._store(tile)

    @T.inline
    def _store(self, tile: Tile) -> None:
        sums = [local("sums", (PANEL,), "float32") for _ in self.totals]
        for row in T.serial(tile.rows):
            for line, totals in list(zip(sums, self.totals)):
                for vector in T.unroll(self.vectors):
                    store_lanes(line[vector * self.lanes.count], totals[row, vector])
            places = tile.row(row)
            for offset in T.serial(self.scope.count(op("min", self.stage.column.extent - tile.first_column, PANEL))):
                column = tile.first_column + self.scope.below(offset, PANEL)
                tile.store_at({**places, self.stage.column: column}, [line[offset] for line in sums])

    def record(self, tile: Tile, k_tile: Index, row: Index) -> PrimExpr:
        """Where a row's record for a K tile starts."""
        number = T.cast(k_tile, "int64") * self.scope.count(self.stage.m) + tile.first_row + row
        return let("record", number * self.records.bytes)

    def broadcast(self, record: PrimExpr, offset: Index, dtype: str | None = None) -> PrimExpr:
        dtype = dtype or self.operand_dtype
        name = "lane_broadcast_float" if dtype == self.lanes.floats else "lane_broadcast"
        return function(name, dtype, self.scope.tensor(CONVERTED_A), record, offset)

    @T.inline
    def prefetch(self, panel: Panel, start: PrimExpr, part: Index, parts: int) -> None:
        """The hardware's prefetchers stop at each page, and one core needs many lines in flight to reach its rate."""
        lines = -(-panel.packing.packed_tile_bytes // (parts * _CACHE_LINE))
        ahead = max(_PREFETCHED_BYTES, panel.packing.packed_tile_bytes)
        for line in T.unroll(lines):
            prefetch_line(panel.tensor, start, ahead + (part * lines + line) * _CACHE_LINE)

    def promoted(self, group: Group, partial: PrimExpr, total: PrimExpr, record: PrimExpr, at: Index) -> PrimExpr:
        """Adds a group's sum to a total. `at` is where the record has the group's scale and sum."""
        lanes, value, a_sum = self.lanes, partial, self.broadcast(record, at + 4, self.lanes.floats)
        offset = None if group.offset is None else lanes.real("mul", group.offset, a_sum)
        if not self.dot.sums_integers:
            return group.scaled(value, total if offset is None else lanes.real("add", offset, total))
        value = lanes.real("to_float", value)
        if group.zero is not None:
            value = lanes.real("fnma", group.zero, a_sum, value)  # both are whole numbers below 2^24, so this is exact
        return lanes.real("fma", group.scaled(value, offset), self.broadcast(record, at, lanes.floats), total)


class Sums:
    """A block of partial sums in registers. Short ones are widened before they can overflow."""

    def __init__(self, kernel: PanelKernel, panel: Panel, count: int, products: int) -> None:
        """Each sum will take this many products."""
        self.dot, self.lanes, self.count = kernel.dot, kernel.lanes, count
        self.steps, self.short = products // self.dot.k, None
        self.sums = local("partial", (count,), self.lanes.words if self.dot.sums_integers else self.lanes.floats)
        if self.dot.sum_bits == 16:
            most = (2**15 - 1) // (2 * 128 * max(panel.recipe.largest, 1))
            self.steps = min(1 << most.bit_length() - 1, self.steps, 8)
            self.short = local("short_sums", (count,), self.lanes.words)
        self._clear(self.sums)
        if self.short is not None:
            self._clear(self.short)

    @T.inline
    def add(self, index: Index, b: PrimExpr, a: PrimExpr) -> None:
        sums = self.sums if self.short is None else self.short
        sums[index] = function(self.dot.name, str(sums.dtype), sums[index], b, a)

    @T.inline
    def widen(self, index: Index) -> None:
        """Must be called after each `steps` dot products."""
        if self.short is not None:
            self.sums[index] = self.lanes.word("add_halves", self.sums[index], self.short[index])
            self.short[index] = self.lanes.word("zero")

    @T.inline
    def _clear(self, sums: Buffer) -> None:
        for index in T.unroll(self.count):
            sums[index] = self.lanes.word("zero") if self.dot.sums_integers else self.lanes.real("constant", 0)
