"""The epilogue where a thread holds few columns of many rows. It stores them, or encodes them through shared memory."""

from __future__ import annotations

import math

from garrison_dsl.ir.expr import Expr, constant, substitute, walk
from garrison_dsl.ir.lowered import Accumulator, Register, Slot
from garrison_dsl.ir.types import INT32
from garrison_dsl.plan.encoding import Encoding
from garrison_dsl.plan.launch import ORDER
from garrison_dsl.plan.packing import PACKED_ROWS, WARP_ROWS
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.epilogue import Epilogue
from garrison_dsl.templates.cuda.rows import RowMap
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.cuda.side_sums import SideSums
from garrison_dsl.templates.declarations import Index, let, local
from garrison_dsl.templates.encoder import Encoder


class SwappedEpilogue(Epilogue):
    """Making one issues the reads that depend only on a thread's columns."""

    def __init__(self, cta: Cta, row_map: RowMap, unit: WorkUnit, acc: Buffer) -> None:
        super().__init__(cta, row_map, unit, acc)
        stage = cta.stage
        self.together = 2 if not stage.transposed and self.n % 2 == 0 else 1  # columns that one store takes
        tile_step = WARP_ROWS if stage.transposed or stage.tmem else PACKED_ROWS
        column_step = 8 if stage.transposed else 1
        steps = [tile * tile_step + which * column_step for tile in range(self.tiling.mma_tiles) for which in range(2)]
        self.offsets = [self._first_offset() + step for step in steps]
        self.columns = self._columns(steps)
        sums = {Accumulator(number): self._sum(number) for number in range(len(stage.products) + len(stage.side_sums))}
        values = [self.scope.at(stage.output.value, {**self.rows.fixed, **sums, stage.column: c}) for c in self.columns]
        row_axes = {axis.name for axis in stage.rows}
        fetched = self.scope.prefetch(values, row_axes.union(*(each.indices for each in sums.values())))
        self.values = [substitute(value, fetched) for value in values]
        self.reads_by_row = any(isinstance(each, Slot) and each.indices & row_axes for each in walk(*self.values))
        self.dealt_rows = self._deal_rows() if row_map.is_permuted else None

    def write(self) -> None:
        if self.stage.encoding:
            self._encode(self.stage.encoding)
        else:
            self._store()

    @T.inline
    def _store(self) -> None:
        """A read cannot start ahead of an earlier store, so rows that read anything are computed in batches first."""
        columns, own_rows, batch = self._stored_columns(), self.tiling.block_m // 4, self._batch()
        first_row = self.rows.first + self._row_offset(0)
        for outer in T.unroll(own_rows // batch):
            side = self._side_sums(outer * (batch // 2), batch // 2)
            outputs = local("outputs", (batch, len(columns)), "float32")
            output_rows = None if self.dealt_rows is None else local("output_rows", (batch,), "int32")
            for number in T.unroll(batch):
                row = self._find_row(outer * batch + number)
                if output_rows is not None:
                    output_rows[number] = row
                for column, value in list(enumerate(self._outputs(outer * batch + number, row, side))):
                    outputs[number, column] = value
            for number in T.unroll(batch):
                if self._row_offset(outer * batch + number) < self.rows.count:
                    places = self._stored_row(
                        self.scope.below(first_row, self.stage.m), outer * batch + number, output_rows, number
                    )
                    for first in tuple(range(0, len(columns), self.together)):
                        if self.n % self.tiling.block_n == 0 or self.first_column + self.offsets[first] < self.n:
                            self._store_columns(places, columns, outputs, number, first)

    @T.inline
    def _encode(self, encoding: Encoding) -> None:
        """A slab of rows at a time goes through shared memory, where neighbouring threads find whole runs."""
        out_smem, threads, per_run = self.cta.smem["out_smem"], self.tiling.slice_threads, encoding.threads_per_run
        height, runs = int(out_smem.shape[0]), self.tiling.block_n // constant(encoding.run)
        for slab in T.unroll(self.tiling.block_m // height):
            if slab * height < self.rows.count:
                side = self._side_sums(slab * (height // 8), height // 8)
                for number in T.unroll(height // 4):
                    in_tile = slab * (height // 4) + number
                    for offset, value in list(zip(self.offsets, self._outputs(in_tile, self._find_row(in_tile), side))):
                        out_smem[self._row_offset(number), offset] = value
                ptx.bar_sync(ptx.FIRST_K_SLICE, threads)
                for trip in T.serial(-(-height * runs * per_run // threads)):
                    item = trip * threads + self.cta.tid
                    if item < height * runs * per_run:
                        line = item // per_run // runs
                        run = T.min(
                            self.unit.n_tile * runs + item // per_run % runs, (self.n - 1) // constant(encoding.run)
                        )
                        encoder = self._encoder(encoding, slab * height + line, line, run, item % per_run)
                        encoder.encode(slab * height + line < self.rows.count)
                ptx.bar_sync(ptx.FIRST_K_SLICE, threads)

    @T.inline
    def _deal_rows(self) -> Buffer:
        """Each lane looks up every 32nd of the tile's rows, and the others get them by a shuffle."""
        dealt_rows = local("dealt_rows", (-(-self.tiling.block_m // WARP),), "int32")
        for each in T.unroll(dealt_rows.shape[0]):
            dealt_rows[each] = self.row_map.row(self.rows, each * WARP + self.cta.lane)
        return dealt_rows

    def _encoder(self, encoding: Encoding, offset: Index, line: Index, run: Index, lane: Index) -> Encoder:
        def source(column: Expr) -> Expr:
            place = self.scope.count(column) - self.first_column
            return self.scope.symbol(let("output", self.cta.smem["out_smem"][line, place]))

        places = self.row_map.places(self.rows, self.row_map.row(self.rows, offset))
        number = self.scope.symbol(run, (self.n - 1) // constant(encoding.run))
        return Encoder(self.scope, encoding, places, number, lane, encoding.threads_per_run, source)

    def _side_sums(self, first_block: Index, blocks: int) -> SideSums | None:
        if not self.stage.side_sums:
            return None
        matrix = self.row_map.places(self.rows, self.rows.first)
        lines = [{**matrix, self.stage.column: each} for each in self._stored_columns()]
        side = SideSums(
            self.cta, blocks, lines, lambda offset: self.row_map.places(self.rows, self.row_map.row(self.rows, offset))
        )
        side.multiply(first_block)
        return side

    def _sum(self, product: int) -> Expr:
        return Register(f"$sum{product}")

    def _first_offset(self) -> Index:
        """Where in the N tile a thread's first column lies."""
        cta = self.cta
        if self.stage.transposed:
            return cta.first_line + cta.lane // 4
        if self.stage.tmem:
            return cta.first_line + cta.lane // 4 * 2
        return cta.warpgroup * self.tiling.mma_tiles * PACKED_ROWS + cta.warp_in_group * WARP_ROWS + cta.lane // 4 * 2

    def _columns(self, steps: list[int]) -> list[Expr]:
        """Without an edge, they differ by constants, and so share one address. Past it, the last ones come again."""
        together, count = self.together, self.n // self.together
        first = let("first_own", (self.first_column + self.offsets[0]) // together)
        if self.n % self.tiling.block_n == 0:
            return [self.scope.below(first, count - steps[-1] // together) * together + step for step in steps]
        clamped = [let("own", T.min(first + step // together, count - 1)) for step in steps[::together]]
        return [self.scope.below(each, count) * together + which for each in clamped for which in range(together)]

    def _stored_columns(self) -> list[Expr]:
        if not self.stage.scatters_columns:
            return self.columns
        slots: list[Expr] = [Slot(ORDER, "", INT32, (column,)) for column in self.columns]
        fetched = self.scope.prefetch(slots, set())
        return [fetched[slot] for slot in slots]

    def _batch(self) -> int:
        if not self.reads_by_row and self.dealt_rows is None and not self.stage.side_sums:
            return 1
        spare = self.cta.spare_registers
        values = 64 if spare >= 64 else 32 if spare >= 32 else 16
        most = max(values // len(self.columns) // (4 if self.stage.side_sums else 1), 2)
        return math.gcd(self.tiling.block_m // 4, most)

    def _row_offset(self, number: Index) -> Index:
        """Where in the M tile one of a thread's rows lies."""
        return number // 2 * 8 + self.cta.lane % 4 * 2 + number % 2

    def _find_row(self, number: Index) -> Index:
        if self.dealt_rows is None:
            return self.row_map.row(self.rows, self._row_offset(number))
        return let("row", ptx.shfl_sync(self.dealt_rows[number // 8], self._row_offset(number % 8)))

    def _stored_row(self, first_row: Expr, number: Index, found: Buffer | None, in_batch: Index) -> dict[Expr, Expr]:
        """A row that is stored needs no clamping, so the addresses of a thread's rows differ by constants."""
        if found is not None:
            return self.row_map.places(self.rows, found[in_batch])
        below = self.scope.below(number, self.tiling.block_m // 4)
        return self.row_map.places(self.rows, first_row + below // 2 * 8 + below % 2)

    def _outputs(self, number: Index, row: Index, side: SideSums | None) -> list[PrimExpr]:
        """The values in one of a thread's rows. All reads are unconditional."""
        places, values = self.row_map.places(self.rows, row), []
        for column, value in enumerate(self.values):
            known = dict(places)
            for product in range(len(self.stage.products)):
                known[self._sum(product)] = self._total(product, column // 2, number // 2, column % 2, number % 2)
            for each in range(len(self.stage.side_sums)):
                assert side
                known[self._sum(len(self.stage.products) + each)] = side.total(
                    each, column // 2, number // 2, column % 2, number % 2
                )
            values.append(substitute(value, known))
        return self.scope.evaluate_all(values, "float32")

    def _store_columns(
        self, places: dict[Expr, Expr], columns: list[Expr], outputs: Buffer, number: Index, first: int
    ) -> None:
        self._store_row(places, [(columns[i], outputs[number, i]) for i in range(first, first + self.together)])
