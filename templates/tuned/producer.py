"""The producers: each stage gets one step's blobs of weights, its rows, and the rows' scales if they are promoted."""

from __future__ import annotations

from collections.abc import Iterator

from garrison_dsl.ir.expr import Expr, Int, constant, op, substitute
from garrison_dsl.ir.lowered import Pointer, Register, Var, guarded, word
from garrison_dsl.ir.packing import BLOB_DEPTH, BLOB_ROWS, Packing
from garrison_dsl.ir.plan import Tuned
from garrison_dsl.ir.program import TensorMap
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.templates.tuned.context import Context, Ring
from garrison_dsl.templates.tuned.shared import SWIZZLE_BYTES
from garrison_dsl.templates.tuned.work import Piece, Work


def threads_copy(tuned: Tuned) -> bool:
    """Whether the producers' threads move rows themselves, rather than leave it to the copy engine."""
    return tuned.source.pitch is None


def arrivals(tuned: Tuned) -> int:
    return 1 + 32 * threads_copy(tuned)


def declare_tensor_map(context: Context, rows: Expr) -> None:
    body, source, block_m = context.body, context.tuned.source, context.tiling.block_m
    assert source.pitch is not None
    size, tensor = context.instruction.bits // 8, body.parameter(source.key, "tensor")
    count = body.parameter(body.on_host("$map_rows", rows).name)
    body.tensor_map = TensorMap(tensor, count, source.length, size, source.pitch * size, block_m)
    shape = f"{source.length}, {count}, {size}, {source.pitch * size}, {SWIZZLE_BYTES // size}, {block_m}"
    body.line(f"row_map = T.create_tma_descriptor({size - 1}, 2, {tensor}.data, {shape}, 1, 1, 0, 3, 2, 0)")


def write_producer(context: Context, work: Work, warp: Expr) -> None:
    """With several warps, each takes every few stages, which hides the time that it spends reading memory."""
    body, source = context.body, context.tuned.source
    busy = threads_copy(context.tuned) or source.scale is not None
    warps = min(context.tiling.producers // 32, context.tiling.stages) if busy else 1
    with body.when(op("<", warp, warps)):
        ring, turn = Ring(context, phase=1), body.variable("warp_turn", 0) if warps > 1 else None
        with work.pieces() as piece, body.when(piece.rows.valid):
            held = _held_rows(context, work, piece) if busy else []
            starts = _row_starts(context, held) if threads_copy(context.tuned) and source.code is None else None
            with body.loop("i", piece.steps) as i:
                (stage, phase), mine = ring.take(), Int(1)
                if turn:
                    now = body.let("now", turn, warps - 1)
                    body.assign(turn, (now + 1) % warps)
                    mine = op("==", now, warp)
                with body.when(mine):
                    step = body.let("k_block", piece.first_step + i, context.steps - 1)
                    _fill(context, work, piece, stage, phase, step, held, starts)
        if threads_copy(context.tuned):
            body.do("finish_copies")


def _held_rows(context: Context, work: Work, piece: Piece) -> list[dict[Expr, Expr]]:
    """The row axes of every 32nd row from this lane's on."""
    return [work.row_map.places(piece.rows, context.lane + first) for first in range(0, context.tiling.block_m, 32)]


def _row_starts(context: Context, held: list[dict[Expr, Expr]]) -> str:
    """Where each held row starts, in units of 16 bytes; -1 for a row of zeros."""
    body, source = context.body, context.tuned.source
    starts = body.array("row_starts", len(held), "int32")
    for number, places in enumerate(held):
        body.assign(body.at(starts, number), -1)
        with body.when(substitute(source.present, places)):
            body.assign(body.at(starts, number), substitute(source.start, places) // (128 // context.instruction.bits))
    return starts


def _fill(
    context: Context,
    work: Work,
    piece: Piece,
    stage: Expr,
    phase: Expr,
    step: Expr,
    held: list[dict[Expr, Expr]],
    starts: str | None,
) -> None:
    body, tiling, lane, full = context.body, context.tiling, context.lane, context.full(stage)
    bulk = context.plan.request.target.bulk_copies
    by_tiles, scales_in_chunks = (
        not threads_copy(context.tuned),
        tiling.family == "tcgen05" and context.instruction.scale,
    )
    scales = list(_row_scales(context, step, held))
    body.do("barrier_wait", context.empty(stage), phase)
    for index, value in scales:
        with body.when(op("<", lane, tiling.block_m)):
            row = lane + index
            place = row // 128 * 128 + row % 32 * 4 + row // 32 % 4 if scales_in_chunks else row
            body.do("write_shared", context.scales_at(stage) + place * 4, value)
    if context.tuned.source.code is not None:
        _write_codes(context, work, piece, stage, step, context.tuned.source.code)
    if scales_in_chunks:
        body.do("fence_async")
    body.do("sync_warp")
    with body.block(f"if {body.call('elect', dtype='int32')} != 0"):
        if bulk:
            body.do("arrive_expecting", full, context.shared.weight_bytes + by_tiles * context.shared.row_bytes)
            for to, packing, byte in _blobs(context, piece, stage, step):
                body.do("copy_bulk", to, Pointer(packing.key), byte, packing.blob_bytes, full)
        else:
            body.do("barrier_arrive", full)
        if by_tiles:
            width = SWIZZLE_BYTES * 8 // context.instruction.bits
            for box in range(BLOB_DEPTH // width):
                to = context.rows_at(stage) + box * tiling.block_m * SWIZZLE_BYTES
                body.do("copy_box", to, "row_map", step * BLOB_DEPTH + box * width, piece.rows.first, full)
    if not bulk:
        for to, packing, byte in _blobs(context, piece, stage, step):
            with body.loop("trip", -(-packing.blob_bytes // 512), "unroll") as trip:
                offset = trip * 512 + lane * 16
                with body.when(op("<", offset, packing.blob_bytes)):
                    body.do("copy16", to + offset, Pointer(packing.key), byte + offset, 1)
    if starts:
        _copy_rows(context, piece, stage, step, starts)
    if not by_tiles:
        body.do("arrive_after_copies", full)
    body.do("sync_warp")


def _row_scales(context: Context, step: Expr, held: list[dict[Expr, Expr]]) -> Iterator[tuple[int, Expr]]:
    """Read before the wait for the stage. Each comes with its place in the stage, less the lane."""
    source, axis = context.tuned.source, context.plan.row_operands[0].along
    if source.scale is None:
        return
    for run in range(BLOB_DEPTH // source.scale_grain):
        last = (constant(axis.extent) - 1) // source.scale_grain
        depth = op("min", step * (BLOB_DEPTH // source.scale_grain) + run, last) * source.scale_grain
        for number, places in enumerate(held):
            value = substitute(source.scale, {**places, axis: depth})
            yield (
                run * context.tiling.block_m + number * 32,
                Register(context.body.variable("scale", value, "uint32"), "uint32"),
            )


def _blobs(context: Context, piece: Piece, stage: Expr, step: Expr) -> Iterator[tuple[Expr, Packing, Expr]]:
    """For each blob of the stage: where it goes, and its first byte. Past the edge, the last blob comes again."""
    count = context.tiling.block_n // BLOB_ROWS
    for gemm, packing in enumerate(context.plan.packings):
        for blob in range(count):
            depth, row = step, piece.column_tile * count + blob
            if context.tuned.transposed:
                depth, row = piece.column_tile * (count // 2) + blob // 2, step * 2 + blob % 2
            place = op("min", depth, packing.blobs[0].size - 1), op("min", row, packing.blobs[1].size - 1)
            yield (
                context.blob_at(stage, gemm, blob),
                packing,
                packing.blobs(*place, piece.rows.matrix) * packing.blob_bytes,
            )


def _write_codes(context: Context, work: Work, piece: Piece, stage: Expr, step: Expr, code: Expr) -> None:
    """Compute the rows' codes from wherever their bits lie, and put each in its place in a lane."""
    body, instruction, axis = context.body, context.instruction, context.plan.row_operands[0].along
    per_word, words = 32 // instruction.bits, BLOB_DEPTH * instruction.bits // 32
    with body.loop("trip", op("cdiv", piece.rows.count * words, 32)) as trip:
        item = trip * 32 + context.lane
        row, index = body.let("line", item // words, context.tiling.block_m - 1), body.let("word", item % words)
        places, codes = work.row_map.places(piece.rows, row), Int(0)
        for element in range(per_word):
            depth = step * BLOB_DEPTH + index * per_word + element
            value = guarded(simplify(op("<", depth, axis.extent)), substitute(code, {**places, axis: depth}))
            codes = word(
                "deposit", codes, value, element * instruction.bits + instruction.shift(instruction.row_carrier)
            )
        swizzled = body.let("swizzled", f"{body.text(index // 4)} ^ {body.text(row % 8)}", 7)
        body.do("write_shared", context.rows_at(stage) + row * SWIZZLE_BYTES + swizzled * 16 + index % 4 * 4, codes)


def _copy_rows(context: Context, piece: Piece, stage: Expr, step: Expr, starts: str) -> None:
    """Sixteen bytes a thread, swizzled as the copy engine would. Rows past the tile's end are left as they are."""
    body, source, block_m, lane = context.body, context.tuned.source, context.tiling.block_m, context.lane
    per_row = context.instruction.bits  # pieces of 16 bytes in a row of a stage
    piece_in_row, rows_at_once = lane % per_row, 32 // per_row
    position = body.let("position", step * per_row + piece_in_row)
    with (
        body.loop("held", -(-block_m // 32), "unroll") as held,
        body.when(op("<", held * 32, piece.rows.count)),
        body.loop("trip", min(block_m, 32) // rows_at_once, "unroll") as trip,
    ):
        owner = trip * rows_at_once + lane // per_row
        start = Var(body.fresh("start"), low=-1)
        body.line(f"{start} = {body.call('from_lane', body.at(starts, held), owner, dtype='int32')}")
        present = body.let("present", op(">=", start, 0) * op("<", position, source.length * per_row // BLOB_DEPTH))
        row = held * 32 + owner
        swizzled = body.let("swizzled", f"{body.text(piece_in_row % 8)} ^ {body.text(row % 8)}", 7)
        to = context.rows_at(stage) + (piece_in_row // 8 * block_m + row) * SWIZZLE_BYTES + swizzled * 16
        body.do("copy16", to, Pointer(source.key), op("where", present, start + position, 0) * 16, present)
