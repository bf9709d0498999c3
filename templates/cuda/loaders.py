"""Loaders: each brings its part of a K tile into a stage, and arrives at the stage's full mbarrier for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.ir.simplify import is_multiple
from garrison_dsl.plan.operands import CHUNK_BYTES, SWIZZLE_BYTES, Boxes, Stored, StoredMatrix
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS, Packing
from garrison_dsl.plan.stages import TensorCoreStage
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.plan.work import BATCH_ROWS
from garrison_dsl.templates.compat import Buffer, BufferLoad, T, tirx
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import BOX_CHUNKS, Cta, swizzled
from garrison_dsl.templates.cuda.pipeline import Pipeline
from garrison_dsl.templates.cuda.rows import RowMap
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.declarations import Index, let, local, modulo
from garrison_dsl.templates.scope import Places

ROW_LANES = 8  # where threads move rows, this many lanes share each row, and each warp takes a run of the rows
_MULTICAST = {
    ptx.cp_async_bulk: ptx.cp_async_bulk_multicast,
    ptx.cp_async_bulk_tensor: ptx.cp_async_bulk_tensor_multicast,
}


@dataclass(frozen=True)
class StoredBox:
    """One box of a matrix that is loaded as it is stored, and where in that matrix it starts."""

    matrix: StoredMatrix
    boxes: Boxes
    buffer: Buffer
    number: int
    line: Index
    byte: Index

    def start(self, stage: Index) -> BufferLoad:
        return self.buffer[stage, self.number, 0, 0]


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

    def prefetch_to_l2(self, unit: WorkUnit, k_tile: Index) -> None:
        """One thread asks for B's part of a K tile."""
        for _, _, packing, byte in self._packed_tiles(unit, k_tile // (K_TILE // self.cta.tiling.k_tile)):
            start = self.scope.evaluate(byte, "int64")
            ptx.cp_async_bulk_prefetch(self.scope.tensor(packing.key), start, packing.packed_tile_bytes)
        for each in self._stored_b(unit, k_tile):
            ptx.cp_async_bulk_prefetch_tensor(self.cta.tensor_maps[each.matrix.key], each.byte, each.line)

    def _packed_tiles(self, unit: WorkUnit, k_tile: Index) -> Iterator[tuple[int, int, Packing, Expr]]:
        """Each product's packed tiles for a stage, with the first byte of each."""
        for number, packing in enumerate(self.stage.packings):
            for tile in range(self.cta.tiling.block_n // PACKED_ROWS):
                yield number, tile, packing, self._first_byte(packing, unit, k_tile, Int(tile))

    def _first_byte(self, packing: Packing, unit: WorkUnit, k_tile: Index, tile: Expr) -> Expr:
        """Of one of a stage's packed tiles. Past the edge, the last comes again."""
        scope, stage, count = self.scope, self.stage, self.cta.tiling.block_n // PACKED_ROWS
        k = scope.below(k_tile, op("cdiv", stage.products[0].k.extent, K_TILE))
        n = scope.below(unit.n_tile, stage.n_tiles)
        depth, row = (n * (count // 2) + tile // 2, k * 2 + tile % 2) if stage.transposed else (k, n * count + tile)
        place = op("min", depth, packing.k_tiles - 1), op("min", row, packing.n_tiles - 1)
        matrix = scope.below(unit.rows.matrix, stage.matrices.count)
        return packing.tile_number(*place, matrix) * packing.packed_tile_bytes

    def _b_packed(self, number: int, stage: Index, tile: Index, byte: Index = 0) -> BufferLoad:
        return self.cta.smem[f"b_packed{number}"][stage, tile, byte]

    def _stored_b(self, unit: WorkUnit, k_tile: Index) -> Iterator[StoredBox]:
        block_n = self.cta.tiling.block_n
        for number, each in enumerate(self.stage.products):
            if isinstance(each.b.origin, StoredMatrix):
                axes, buffer = each.b.recipe.coordinates, self.cta.smem[f"b_codes{number}"]
                places = axes.of_matrix(self.scope.below(unit.rows.matrix, self.stage.matrices.count))
                yield from self._stored_boxes(each.b.origin, buffer, places, unit.n_tile * block_n, block_n, k_tile)

    def _stored_boxes(
        self, matrix: StoredMatrix, buffer: Buffer, places: Places, first_row: Index, rows: int, k_tile: Index
    ) -> Iterator[StoredBox]:
        boxes = matrix.boxes(rows, self.cta.tiling.k_tile)
        line, byte = (self.scope.index(self.scope.at(each, places)) for each in (matrix.first_line, matrix.first_byte))
        if matrix.word_bits:
            line, byte = line + k_tile * boxes.lines, byte + first_row * (matrix.word_bits // 8)
        else:
            line, byte = line + first_row, byte + k_tile * (self.cta.tiling.k_tile * matrix.bits // 8)
        line = let("line", line)
        for box in range(boxes.count):
            yield StoredBox(matrix, boxes, buffer, box, line, byte + box * boxes.line_bytes)


class TmaLoader(Loader):
    """One elected thread issues bulk copies of packed tiles, and the boxes of the operands that have tensor maps.

    The CTAs of a cluster take turns with the copies of the operand that they share.
    """

    @staticmethod
    def arrivals(stage: TensorCoreStage) -> int:
        return 1

    @T.inline
    def load(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        shares_a = self.cta.tiling.cluster_n > 1 and not self.cta.tiling.is_pair
        if self.cta.warp == 0:
            ptx.bar_warp_sync()
            if ptx.elect_sync() != 0:
                ptx.mbarrier_arrive_expect_tx(self.full[stage], self._tx_bytes())
                self._issue(list(self._b_copies(unit, stage, k_tile)), self.cta.tiling.cluster_m > 1, stage, k_tile)
                self._issue(list(self._a_copies(unit, stage, k_tile)), shares_a, stage, k_tile)

    @T.inline
    def _issue(self, copies: list[tuple[Any, ...]], is_shared: bool, stage: Index, k_tile: Index) -> None:
        for number, copy in list(enumerate(copies)):
            if not is_shared:
                copy[0](*copy[1:], self.full[stage])
            elif (k_tile * len(copies) + number) % 2 == self.cta.rank:
                _MULTICAST[copy[0]](*copy[1:], self.full[stage])

    def _a_copies(self, unit: WorkUnit, stage: Index, k_tile: Index) -> Iterator[tuple[Any, ...]]:
        """Here and below: an instruction, where its copy goes, and what it copies."""
        tiling, origin, maps = self.cta.tiling, self.a.origin, self.cta.tensor_maps
        if isinstance(origin, StoredMatrix):
            for each in self._stored_boxes(
                origin, self.cta.smem["a_smem"], {}, unit.rows.first, tiling.block_m, k_tile
            ):
                yield ptx.cp_async_bulk_tensor, each.start(stage), maps[origin.key], each.byte, each.line
        elif isinstance(origin, Stored) and self.a.copy == "TMA":
            bits = max(self.a.bits, 8)  # of an element of the tensor map
            columns = tiling.k_tile * self.a.bits // bits
            line = modulo(unit.rows.first, self.scope.size(BATCH_ROWS)) if origin.is_shared else unit.rows.first
            line = line + self.cta.rank * tiling.a_rows if tiling.is_pair else line
            for box, first in enumerate(range(0, columns, SWIZZLE_BYTES * 8 // bits)):
                source = maps[origin.key], k_tile * columns + first, line
                yield ptx.cp_async_bulk_tensor, self.cta.a_chunk(stage, box, 0, 0), *source

    def _b_copies(self, unit: WorkUnit, stage: Index, k_tile: Index) -> Iterator[tuple[Any, ...]]:
        tiling, scope, smem = self.cta.tiling, self.scope, self.cta.smem
        tiled = ptx.cp_async_bulk_tensor_evict_first if tiling.swapped else ptx.cp_async_bulk_tensor
        for each in self._stored_b(unit, k_tile):
            yield tiled, each.start(stage), self.cta.tensor_maps[each.matrix.key], each.byte, each.line
        halves = K_TILE // tiling.k_tile  # a stage may hold only one of a packed tile's two boxes
        for number, tile, packing, byte in self._packed_tiles(unit, k_tile // halves):
            tensor, recipe, start = scope.tensor(packing.key), self.stage.recipes[number], scope.evaluate(byte, "int64")
            if self.stage.products[number].b.route != "from shared memory":
                yield (
                    ptx.cp_async_bulk,
                    self._b_packed(number, stage, tile),
                    tensor,
                    start,
                    self.stage.products[number].b.tile_bytes,
                )
                continue
            size = PACKED_ROWS * packing.line_bytes
            for box in range(recipe.code_bytes // halves // size):
                codes = smem[f"b_codes{number}"][stage, box, tile * PACKED_ROWS, 0]
                if packing.padded:
                    line = scope.evaluate(byte // packing.line_bytes, "int32")
                    yield tiled, codes, self.cta.tensor_maps[packing.key], 0, line
                else:
                    yield ptx.cp_async_bulk, codes, tensor, start + (k_tile % halves + box) * size, size
            if recipe.field_bytes:
                fields = smem[f"b_fields{number}"][stage, tile, 0]
                yield ptx.cp_async_bulk, fields, tensor, start + recipe.code_bytes, recipe.field_bytes

    def _tx_bytes(self) -> Index:
        tiling = self.cta.tiling
        is_whole = self.a.is_mn_major or tiling.is_pair
        rows = 0 if self.a.copy != "TMA" else tiling.a_rows if is_whole else self.row_map.height
        of_a_tile = sum(each.code_bytes + each.field_bytes * (not tiling.as_stored) for each in self.stage.recipes)
        b_bytes = of_a_tile * tiling.block_n // PACKED_ROWS * tiling.k_tile // K_TILE
        return rows * (tiling.k_tile * self.a.bits // 8) + b_bytes


class CpAsyncLoader(Loader):
    """Each thread copies chunks of 16 bytes. A is swizzled as TMA would, and its rows past the tile are left alone."""

    def __init__(self, cta: Cta, row_map: RowMap, pipeline: Pipeline) -> None:
        super().__init__(cta, row_map, pipeline)
        # Each thread looks after the same few rows of A for a whole work unit.
        warps = min(max(cta.tiling.block_m // 16, 1), cta.stage.producer_warps)
        self.own_rows = cta.tiling.block_m // warps * ROW_LANES // WARP
        self.lane_in_row, self.first_row = cta.lane % ROW_LANES, cta.lane // ROW_LANES
        self.has_rows = warps == cta.stage.producer_warps or cta.warp < warps
        self.copies_a, self.copies_b = self.a.copy == "cp.async", self.stage.products[0].b.copy == "cp.async"
        if self.copies_a:
            self.row_starts = local("row_starts", (self.own_rows,), "int32")  # in chunks; -1 for a row of zeros

    @T.inline
    def begin(self, unit: WorkUnit) -> None:
        if self.copies_a and self.has_rows:
            for number in T.unroll(self.own_rows):
                places = self.row_map.places(unit.rows, self.row_map.row(unit.rows, self._row(number)))
                self.row_starts[number] = -1
                if self.scope.holds(self.scope.at(self._origin.present, places)):
                    start = self.scope.at(self._origin.start, places) // self.a.chunk_values
                    self.row_starts[number] = self.scope.evaluate(start, "int32")

    def load(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        if self.copies_b:
            self._copy_b(unit, stage, k_tile)
            for box in list(self._stored_b(unit, k_tile)):
                self._copy_box(box, stage)
        if self.copies_a:
            self._copy_a(unit, stage, k_tile)
        ptx.cp_async_mbarrier_arrive(self.full[stage])

    def finish(self) -> None:
        ptx.cp_async_wait_all()

    def _row(self, number: Index) -> Index:
        return (self.cta.warp * self.own_rows + number) * (WARP // ROW_LANES) + self.first_row

    @property
    def _origin(self) -> Stored:
        assert isinstance(self.a.origin, Stored)
        return self.a.origin

    @T.inline
    def _copy_b(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        """Each thread keeps to one tile, so that the addresses of its chunks differ by constants."""
        count = self.cta.tiling.block_n // PACKED_ROWS
        threads = self.stage.producer_warps * WARP // count
        tile = self.cta.tid // threads if count > 1 else 0
        first = self.cta.tid % threads * CHUNK_BYTES
        for number, packing in list(enumerate(self.stage.packings)):
            byte = self._first_byte(packing, unit, k_tile, self.scope.below(tile, count))
            source = self.scope.evaluate(byte, "int64") + first
            for offset in tuple(range(0, packing.packed_tile_bytes, threads * CHUNK_BYTES)):
                is_whole = offset + threads * CHUNK_BYTES <= packing.packed_tile_bytes
                if is_whole or first < packing.packed_tile_bytes - offset:
                    ptx.cp_async[CHUNK_BYTES](
                        self._b_packed(number, stage, tile, first + offset),
                        self.scope.tensor(packing.key),
                        source + offset,
                        1,
                    )

    @T.inline
    def _copy_box(self, box: StoredBox, stage: Index) -> None:
        threads, chunks = self.stage.producer_warps * WARP, box.boxes.line_bytes // CHUNK_BYTES
        lines, line_bytes = self.scope.index(box.matrix.lines), self.scope.index(box.matrix.line_bytes)
        chunk, size = self.cta.tid % chunks, CHUNK_BYTES // 2 if box.matrix.padded else CHUNK_BYTES
        byte = box.byte + chunk * size
        for trip in T.unroll(box.boxes.lines * chunks // threads):
            line = trip * (threads // chunks) + self.cta.tid // chunks
            present = T.And(box.line + line < lines, byte < line_bytes)
            ptx.cp_async[size](
                box.buffer[stage, box.number, line, swizzled(chunk, line, box.boxes.line_bytes) * CHUNK_BYTES],
                self.scope.tensor(box.matrix.key),
                self._if_present(present, T.cast(box.line + line, "int64") * line_bytes + byte),
                present,
            )

    @T.inline
    def _copy_a(self, unit: WorkUnit, stage: Index, k_tile: Index) -> None:
        chunks, size = self.cta.tiling.k_tile // self.a.chunk_values, self.a.chunk_bytes
        if self.has_rows:
            for number in T.unroll(self.own_rows):
                row = self._row(number)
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
        if not is_multiple(self._origin.length, self.cta.tiling.k_tile):
            tests.append(chunk < self.scope.index(self._origin.length // self.a.chunk_values))
        return tirx.all(*tests) if tests else True
