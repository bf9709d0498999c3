"""The producers: each stage gets one step's blobs of weights, its rows, and the rows' scales if they are promoted."""

from __future__ import annotations

from collections.abc import Iterator

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import Expr, op
from garrison_dsl.ir.lowered import Pointer
from garrison_dsl.ir.program import TensorMap
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS, Packing
from garrison_dsl.plan.results import TensorCores
from garrison_dsl.templates.tuned.context import Context, Ring
from garrison_dsl.templates.tuned.row_copies import RowCopier, RowScales, row_warps, write_codes, writing_lanes
from garrison_dsl.templates.tuned.rows import RowMap
from garrison_dsl.templates.tuned.shared import SWIZZLE_BYTES
from garrison_dsl.templates.tuned.work import Piece, Work


def threads_copy(tuned: TensorCores) -> bool:
    """Whether the producers' threads move rows themselves, rather than leave it to the copy engine."""
    return tuned.source.pitch is None


def working_warps(target: Target, tuned: TensorCores, block_m: int) -> int:
    """The producers that have anything to do. They all work on the same stage."""
    if not target.has_tma:
        return 4
    return row_warps(block_m) if has_thread_work(tuned) else 1


def arrivals(context: Context) -> int:
    """One for the copy engine, and one for each thread's writes and for its copies."""
    tuned, target = context.tensor_cores, context.plan.request.target
    warps = working_warps(target, tuned, context.tiling.block_m)
    return target.has_tma + warps * (writing_lanes(tuned.source) + 32 * threads_copy(tuned))


def declare_tensor_map(context: Context, row_map: RowMap) -> None:
    body, source, height = context.body, context.tensor_cores.source, context.body.parameter(row_map.height.name)
    assert source.pitch is not None
    size, tensor = context.instruction.bits // 8, body.parameter(source.key, "tensor")
    count = body.parameter(body.on_host("$map_rows", context.plan.row_count).name)
    body.tensor_map = TensorMap(tensor, count, source.length, size, source.pitch * size, height)
    shape = f"{source.length}, {count}, {size}, {source.pitch * size}, {SWIZZLE_BYTES // size}, {height}"
    body.line(f"row_map = T.create_tma_descriptor({size - 1}, 2, {tensor}.data, {shape}, 1, 1, 0, 3, 2, 0)")


def write_producer(context: Context, work: Work, warp: Expr) -> None:
    body, tuned, target = context.body, context.tensor_cores, context.plan.request.target
    warps = working_warps(target, tuned, context.tiling.block_m)
    with body.when(op("<", warp, warps)):
        ring, warp = Ring(context, phase=1), body.let("producer", warp, warps - 1)
        with work.pieces() as piece, body.when(piece.rows.valid):
            copies = threads_copy(tuned) and tuned.source.code is None
            copier = RowCopier(context, work.row_map, piece, warp) if copies else None
            scales = RowScales(context, work.row_map, piece, warp) if tuned.source.scale is not None else None
            with body.loop("i", piece.steps) as i:
                (stage, phase), step = ring.take(), body.let("k_block", piece.step(i), context.steps - 1)
                if scales:
                    scales.read(step, op("max", op("==", i, 0), op("==", step, piece.first_step)))
                body.do("barrier_wait", context.empty(stage), phase)
                if target.has_tma:
                    with body.when(op("==", warp, 0)):
                        _start_copy_engine(context, piece, work.row_map.height, stage, step)
                else:
                    _copy_blobs(context, piece, stage, step, warp * 32 + context.lane, warps * 32)
                if copier:
                    copier.copy(stage, step)
                if threads_copy(tuned):
                    body.do("arrive_after_copies", context.full(stage))
                if scales:
                    scales.write(stage, step)
                if tuned.source.code is not None:
                    write_codes(context, work.row_map, piece, stage, step, warp * 32 + context.lane, warps * 32)
                    _announce_writes(context, stage)
                elif scales:
                    with body.when(scales.writes_in(step)):
                        _announce_writes(context, stage)
                body.do("sync_warp")
        if threads_copy(tuned):
            body.do("finish_copies")


def has_thread_work(tuned: TensorCores) -> bool:
    return threads_copy(tuned) or writing_lanes(tuned.source) > 0


def _announce_writes(context: Context, stage: Expr) -> None:
    """Each writer arrives for itself. One lane after a warp barrier would do, but racecheck does not follow that."""
    if context.tiling.family == "tcgen05" and context.instruction.scale:
        context.body.do("fence_async")
    context.body.do("barrier_arrive", context.full(stage))


def _start_copy_engine(context: Context, piece: Piece, height: Expr, stage: Expr, step: Expr) -> None:
    body, full, by_tiles = context.body, context.full(stage), not threads_copy(context.tensor_cores)
    width = SWIZZLE_BYTES * 8 // context.instruction.bits
    boxes = by_tiles * K_TILE // width
    body.do("sync_warp")
    with body.block(f"if {body.call('elect', dtype='int32')} != 0"):
        expected = body.let("expected", height * (boxes * SWIZZLE_BYTES) + context.shared.weight_bytes)
        body.do("arrive_expecting", full, expected)
        for to, packing, byte in _blobs(context, piece, stage, step):
            body.do("copy_bulk", to, Pointer(packing.key), byte, packing.packed_tile_bytes, full)
        for box in range(boxes):
            to = context.rows_at(stage) + box * context.tiling.block_m * SWIZZLE_BYTES
            body.do("copy_box", to, "row_map", step * K_TILE + box * width, piece.rows.first, full)


def _copy_blobs(context: Context, piece: Piece, stage: Expr, step: Expr, thread: Expr, threads: int) -> None:
    body = context.body
    for to, packing, byte in _blobs(context, piece, stage, step):
        with body.loop("trip", -(-packing.packed_tile_bytes // (16 * threads)), "unroll") as trip:
            offset = (trip * threads + thread) * 16
            with body.when(op("<", offset, packing.packed_tile_bytes)):
                body.do("copy16", to + offset, Pointer(packing.key), byte + offset, 1)


def _blobs(context: Context, piece: Piece, stage: Expr, step: Expr) -> Iterator[tuple[Expr, Packing, Expr]]:
    """For each blob of the stage: where it goes, and its first byte. Past the edge, the last blob comes again."""
    count = context.tiling.block_n // PACKED_ROWS
    for gemm, packing in enumerate(context.plan.packings):
        for blob in range(count):
            depth, row = step, piece.column_tile * count + blob
            if context.tensor_cores.transposed:
                depth, row = piece.column_tile * (count // 2) + blob // 2, step * 2 + blob % 2
            place = op("min", depth, packing.tiles[0].size - 1), op("min", row, packing.tiles[1].size - 1)
            yield (
                context.blob_at(stage, gemm, blob),
                packing,
                packing.tiles(*place, piece.rows.matrix) * packing.packed_tile_bytes,
            )
