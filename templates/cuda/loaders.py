"""Loaders: each brings its part of a K tile into a stage, and arrives at the stage's full mbarrier for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.ir.lowered import guarded, word
from garrison_dsl.ir.simplify import is_multiple, simplify
from garrison_dsl.plan.operands import CHUNK_BYTES, SWIZZLE_BYTES, Stored
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS, Packing
from garrison_dsl.plan.stages import TensorCoreStage
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates.compat import BufferLoad, T, tirx
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import BOX_CHUNKS, Cta
from garrison_dsl.templates.cuda.pipeline import Pipeline
from garrison_dsl.templates.cuda.rows import RowMap
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.declarations import Index, let, local

ROW_LANES = 8  # where threads move rows, this many lanes share each row, and each warp takes a run of the rows


class Loader:
    def __init__(self, cta: Cta, row_map: RowMap, pipeline: Pipeline) -> None:
        self.cta, self.scope, self.stage, self.a = cta, cta.scope, cta.stage, cta.stage.a
        self.row_map, self.full = row_map, pipeline.full

    @staticmethod
    def arrivals(stage: TensorCoreStage) -> int:
        """How many times this loader arrives for one K tile. By default, each producer thread does once."""
        return stage.producer_warps * WARP

    def begin(self, unit: WorkUnit) -> None:
        """Before a work unit's first K tile."""

    def prefetch(self, unit: WorkUnit, number: Index, k_tile: Index) -> None:
        """Before the wait for an empty stage."""

    def load(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """After the CTA's last work unit."""

    def _packed_tiles(self, unit: WorkUnit, k_tile: Index) -> Iterator[tuple[int, int, Packing, Expr]]:
        """Each product's packed tiles for a stage, with the first byte of each. Past the edge, the last comes again."""
        scope, stage, count = self.scope, self.stage, self.cta.tiling.block_n // PACKED_ROWS
        k, n = scope.below(k_tile, stage.k_tiles), scope.below(unit.n_tile, stage.n_tiles)
        for number, packing in enumerate(stage.packings):
            for tile in range(count):
                depth, row = (
                    (n * (count // 2) + tile // 2, k * 2 + tile % 2) if stage.transposed else (k, n * count + tile)
                )
                place = op("min", depth, packing.k_tiles - 1), op("min", row, packing.n_tiles - 1)
                matrix = scope.below(unit.rows.matrix, stage.matrices.count)
                yield number, tile, packing, packing.tile_number(*place, matrix) * packing.packed_tile_bytes

    def _b_packed(self, number: int, stage: Index, tile: int, byte: Index = 0) -> BufferLoad:
        return self.cta.smem[f"b_packed{number}"][stage, tile, byte]


class TmaLoader(Loader):
    """One elected thread issues bulk copies of packed tiles, and the boxes of the operands that have tensor maps."""

    def __init__(self, cta: Cta, row_map: RowMap, pipeline: Pipeline) -> None:
        super().__init__(cta, row_map, pipeline)
        self.box = SWIZZLE_BYTES * 8 // self.a.bits

    @staticmethod
    def arrivals(stage: TensorCoreStage) -> int:
        return 1

    @T.inline
    def load(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        if self.cta.warp == 0:
            ptx.bar_warp_sync()
            if ptx.elect_sync() != 0:
                ptx.mbarrier_arrive_expect_tx(self.full[stage], self._tx_bytes())
                for number, tile, packing, byte in list(self._packed_tiles(unit, k_tile)):
                    source = self.scope.tensor(packing.key), self.scope.evaluate(byte), packing.packed_tile_bytes
                    ptx.cp_async_bulk(self._b_packed(number, stage, tile), *source, self.full[stage])
                for box in list(self._boxes(unit, stage, k_tile)):
                    ptx.cp_async_bulk_tensor(*box, self.full[stage])

    def _boxes(self, unit: WorkUnit, stage: Index, k_tile: Index) -> Iterator[tuple[Any, ...]]:
        """Where each box goes, and the tensor map, column and row that it comes from."""
        maps = self.cta.tensor_maps
        columns = [k_tile * K_TILE + first for first in range(0, K_TILE, self.box)]
        if isinstance(self.a.origin, Stored) and self.a.copy == "TMA":
            for box, column in enumerate(columns):
                yield self.cta.a_chunk(stage, box, 0, 0), maps[self.a.origin.key], column, unit.rows.first
        for number, each in enumerate(self.stage.products):
            if isinstance(origin := each.b.origin, Stored):
                axes = each.b.recipe.coordinates
                places = axes.of_matrix(self.scope.below(unit.rows.matrix, self.stage.matrices.count))
                first = self.scope.count(self.scope.at(origin.start, {**places, axes.row: 0}) // origin.length)
                row = let("b_row", first + unit.n_tile * self.cta.tiling.block_n)
                for box, column in enumerate(columns):
                    yield self.cta.smem[f"b_stored{number}"][stage, box, 0, 0], maps[origin.key], column, row

    def _tx_bytes(self) -> Index:
        a_bytes = K_TILE // self.box * SWIZZLE_BYTES if self.a.copy == "TMA" else 0
        b_bytes = sum(each.b.tile_bytes for each in self.stage.products) * self.cta.tiling.block_n // PACKED_ROWS
        return self.row_map.height * a_bytes + b_bytes


class RowLoader(Loader):
    """A loader in which each thread looks after the same few rows for a whole work unit."""

    def __init__(self, cta: Cta, row_map: RowMap, pipeline: Pipeline) -> None:
        super().__init__(cta, row_map, pipeline)
        self.warps = row_warps(cta.stage)
        self.own_rows = cta.tiling.block_m // self.warps * ROW_LANES // WARP
        self.lane_in_row, self.first_row = cta.lane % ROW_LANES, cta.lane // ROW_LANES
        self.has_rows = self.warps == cta.stage.producer_warps or cta.warp < self.warps

    def _row(self, number: Index, first: Index) -> Index:
        return (self.cta.warp * self.own_rows + number) * (WARP // ROW_LANES) + first


def row_warps(stage: TensorCoreStage) -> int:
    return min(max(stage.tiling.block_m // 16, 1), stage.producer_warps)


class CpAsyncLoader(RowLoader):
    """Each thread copies chunks of 16 bytes. A is swizzled as TMA would, and its rows past the tile are left alone."""

    def __init__(self, cta: Cta, row_map: RowMap, pipeline: Pipeline) -> None:
        super().__init__(cta, row_map, pipeline)
        self.copies_a, self.copies_b = self.a.copy == "cp.async", self.stage.products[0].b.copy == "cp.async"
        if self.copies_a:
            self.row_starts = local("row_starts", (self.own_rows,), "int32")  # in chunks; -1 for a row of zeros

    @T.inline
    def begin(self, unit: WorkUnit) -> None:
        if self.copies_a and self.has_rows:
            for number in T.unroll(self.own_rows):
                places = self.row_map.places(unit.rows, self.row_map.row(unit.rows, self._row(number, self.first_row)))
                self.row_starts[number] = -1
                if self.scope.holds(self.scope.at(self._origin.present, places)):
                    start = self.scope.at(self._origin.start, places) // self.a.chunk_values
                    self.row_starts[number] = self.scope.evaluate(start, "int32")

    def load(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        if self.copies_b:
            self._copy_b(unit, stage, k_tile)
        if self.copies_a:
            self._copy_a(unit, stage, k_tile)
        ptx.cp_async_mbarrier_arrive(self.full[stage])

    def finish(self) -> None:
        ptx.cp_async_wait_all()

    @property
    def _origin(self) -> Stored:
        assert isinstance(self.a.origin, Stored)
        return self.a.origin

    @T.inline
    def _copy_b(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        at_once = self.stage.producer_warps * WARP * CHUNK_BYTES
        for number, tile, packing, byte in list(self._packed_tiles(unit, k_tile)):
            for trip in T.unroll(-(-packing.packed_tile_bytes // at_once)):
                offset = trip * at_once + self.cta.tid * CHUNK_BYTES
                if packing.packed_tile_bytes % at_once == 0 or offset < packing.packed_tile_bytes:
                    source = self.scope.evaluate(byte + self.scope.below(offset, packing.packed_tile_bytes))
                    ptx.cp_async[CHUNK_BYTES](
                        self._b_packed(number, stage, tile, offset), self.scope.tensor(packing.key), source, 1
                    )

    @T.inline
    def _copy_a(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        chunks, size = K_TILE // self.a.chunk_values, self.a.chunk_values * self.a.smem_bits // 8
        if self.has_rows:
            for number in T.unroll(self.own_rows):
                row = self._row(number, self.first_row)
                if (chunks >= ROW_LANES or self.lane_in_row < chunks) and row < unit.rows.count:
                    first = k_tile * chunks + self.lane_in_row
                    # Widened before the box is added, so that a row's boxes share one address.
                    start = T.cast(self.row_starts[number] + first, "int64") * size
                    for box in tuple(range(-(-chunks // BOX_CHUNKS))):
                        present = self._is_present(number, first + box * BOX_CHUNKS)
                        ptx.cp_async[size](
                            self.cta.a_chunk(stage, box, row, self.lane_in_row, row % 8),
                            self.scope.tensor(self._origin.key),
                            self._if_present(present, start + box * BOX_CHUNKS * size),
                            present,
                        )

    def _if_present(self, present: Any, byte: Index) -> Index:
        """cp.async wants a valid address even where it reads nothing."""
        return byte if present is True else T.Select(present, byte, T.int64(0))

    def _is_present(self, number: Index, chunk: Index) -> Any:
        """A chunk is filled with zeros past the end of K, and in a row that is out of range."""
        tests = [] if self._origin.present == Int(1) else [self.row_starts[number] >= 0]
        if not is_multiple(self._origin.length, K_TILE):
            tests.append(chunk < self.scope.index(self._origin.length // self.a.chunk_values))
        return tirx.all(*tests) if tests else True


class ComputingLoader(Loader):
    """Where nothing can be copied, threads compute A's codes from wherever their bits lie, a word at a time."""

    @T.inline
    def load(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        threads, per_word = self.stage.producer_warps * WARP, 32 // self.a.smem_bits
        row_words, chunk_words = K_TILE // per_word, self.a.chunk_values // per_word
        for trip in T.serial((unit.rows.count * row_words + (threads - 1)) // threads):
            item = trip * threads + self.cta.tid
            row, index = item // row_words, item % row_words
            codes = self.scope.evaluate(self._codes(unit, row, k_tile * row_words + index), "uint32")
            chunk = (index // chunk_words) ^ (row % 8)
            value = chunk * self.a.chunk_values + index % chunk_words * (32 // self.a.bits)
            ptx.st_shared_b32(self.cta.smem["a_smem"][stage, 0, row, value], codes)
        ptx.mbarrier_arrive(self.full[stage])

    def _codes(self, unit: WorkUnit, row: Index, number: Index) -> Expr:
        k, per_word = self.stage.products[0].k, 32 // self.a.smem_bits
        places, codes = self.row_map.places(unit.rows, self.row_map.row(unit.rows, row)), Int(0)
        first = self.scope.below(let("word", number), self.stage.k_tiles * K_TILE // per_word) * per_word
        for element in range(per_word):
            code = self.scope.at(self.a.value, {**places, k: first + element})
            codes = word(
                "deposit",
                codes,
                guarded(simplify(op("<", first + element, k.extent)), code),
                element * self.a.smem_bits,
            )
        return codes


class ScaleLoader(RowLoader):
    """A row's eight lanes read eight of its scales at once, which usually lie side by side, and store them in turn."""

    def __init__(self, cta: Cta, row_map: RowMap, pipeline: Pipeline) -> None:
        super().__init__(cta, row_map, pipeline)
        assert self.a.scales
        self.scales, self.per_k_tile = self.a.scales, K_TILE // self.a.scales.group_size
        self.k_tiles_held = ROW_LANES // self.per_k_tile
        self.held = local("held_scales", (self.own_rows,), self.scales.dtype)
        # The reads of the tallest tiles follow the stage's TMA copies. Ahead of them, they cost up to 8%.
        self.reads_early, self._number = self.own_rows <= 8, 0

    @staticmethod
    def arrivals(stage: TensorCoreStage) -> int:
        """Each writer arrives itself. One lane after a warp barrier would do, but racecheck cannot follow that."""
        assert stage.a.scales
        return row_warps(stage) * WARP // ROW_LANES * (K_TILE // stage.a.scales.group_size)

    def prefetch(self, unit: WorkUnit, number: Index, k_tile: Index) -> None:
        self._number = number
        if self.reads_early:
            self._read(unit, k_tile)

    def load(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        if not self.reads_early:
            self._read(unit, k_tile)
        self._store(stage, k_tile)

    @T.inline
    def _read(self, unit: WorkUnit, k_tile: Index) -> None:
        k, size = self.stage.products[0].k, self.scales.group_size
        last = simplify((k.extent - 1) // size)
        if self.has_rows and (self._number == 0 or k_tile == unit.first_k_tile or k_tile % self.k_tiles_held == 0):
            group = T.min(k_tile // self.k_tiles_held * ROW_LANES + self.lane_in_row, self.scope.index(last))
            # Many rows' addresses would not fit the registers. After a shuffle, ptxas cannot keep them across the loop.
            first_row = ptx.shfl_sync(self.first_row, self.cta.lane) if self.own_rows > 4 else self.first_row
            for each in T.unroll(self.own_rows):
                places = self.row_map.places(unit.rows, self.row_map.row(unit.rows, self._row(each, first_row)))
                scale = self.scope.at(self.scales.word, {**places, k: self.scope.below(group, last + 1) * size})
                self.held[each] = self.scope.evaluate(scale, self.scales.dtype)

    @T.inline
    def _store(self, stage: Index, k_tile: Index) -> None:
        if self.has_rows and self.lane_in_row // self.per_k_tile == k_tile % self.k_tiles_held:
            for each in T.unroll(self.own_rows):
                place = self._place(self._row(each, self.first_row))
                self.cta.smem["a_scales"][stage, self.lane_in_row % self.per_k_tile, place] = self.held[each]
            if self.scales.in_tensor_memory:
                ptx.fence_proxy_async()
            ptx.mbarrier_arrive(self.full[stage])

    def _place(self, row: Index) -> Index:
        """tcgen05.cp takes 128 rows at a time, with the words of rows that are 32 apart side by side."""
        return row // 128 * 128 + row % 32 * 4 + row // 32 % 4 if self.scales.in_tensor_memory else row
