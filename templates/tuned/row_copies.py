"""What producers' threads bring to a stage for its rows. A warp takes a run of the rows, and eight lanes share each."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager

from garrison_dsl.ir.expr import Expr, Int, constant, op, product, substitute
from garrison_dsl.ir.lowered import Pointer, Register, Var, guarded, word
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import RowSource
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.rows import RowMap
from garrison_dsl.templates.tuned.shared import SWIZZLE_BYTES
from garrison_dsl.templates.tuned.work import Piece

_ROW_LANES = 8


def row_warps(block_m: int) -> int:
    return min(max(block_m // 16, 1), 4)


def rows_of_a_lane(block_m: int) -> int:
    return block_m // row_warps(block_m) * _ROW_LANES // 32


def writing_lanes(source: RowSource) -> int:
    """How many lanes of a warp store values of their own in a stage."""
    if source.code is not None:
        return 32
    return 0 if source.scale is None else 32 // _ROW_LANES * (K_TILE // source.scale_group_size)


class _OwnRows:
    def __init__(self, context: Context, row_map: RowMap, piece: Piece, warp: Expr) -> None:
        self.context, self.body, self.source = context, context.body, context.tensor_cores.source
        self.row_map, self.rows, self.warp = row_map, piece.rows, warp
        self.count, self.lane = rows_of_a_lane(context.tiling.block_m), context.lane % _ROW_LANES

    @contextmanager
    def each_row(self, afresh: bool = False) -> Generator[tuple[Expr, Expr]]:
        """A number among this lane's rows, and the row's offset in the tile.

        `afresh` passes the offsets through a shuffle, so that what follows from them is not kept across a loop.
        """
        body, at_once, lane = self.body, 32 // _ROW_LANES, self.context.lane
        with body.when(op("<", self.warp, row_warps(self.context.tiling.block_m))):
            first = lane // _ROW_LANES
            if afresh:
                first = body.let("own_row", body.call("from_lane", first, lane, dtype="int32"), at_once - 1)
            with body.loop("held", self.count, "unroll") as number:
                yield number, (self.warp * self.count + number) * at_once + first


class RowCopier(_OwnRows):
    """Sixteen bytes a thread, swizzled as the copy engine would. Rows past the tile's end are left as they are."""

    def __init__(self, context: Context, row_map: RowMap, piece: Piece, warp: Expr) -> None:
        super().__init__(context, row_map, piece, warp)
        body, per_copy = self.body, 128 // context.instruction.bits
        stored = body.tensors[self.source.key.partition(".")[0]]
        body.on_host("$row_pieces", product(*stored.shape) // per_copy)  # for the launch to check that it fits
        self.starts = body.array("row_starts", self.count, "int32")  # in units of 16 bytes; -1 for a row of zeros
        with self.each_row() as (number, row):
            places = row_map.places(self.rows, row)
            body.assign(body.at(self.starts, number), -1)
            with body.when(substitute(self.source.present, places)):
                body.assign(body.at(self.starts, number), substitute(self.source.start, places) // per_copy)

    def copy(self, stage: Expr, step: Expr) -> None:
        body, context, source = self.body, self.context, self.source
        per_row = context.instruction.bits  # pieces of 16 bytes in a row of a stage
        with self.each_row() as (number, row), body.when(op("<", row, self.rows.count) * op("<", self.lane, per_row)):
            start = Var(body.at(self.starts, number), low=-1)
            swizzled = body.let("swizzled", f"{body.text(self.lane)} ^ {body.text(row % 8)}", 7)
            for box in range(-(-per_row // _ROW_LANES)):
                position = step * per_row + box * _ROW_LANES + self.lane
                inside = op("<", position, source.length * per_row // K_TILE)
                present = body.let("present", inside if source.present == Int(1) else op(">=", start, 0) * inside)
                to = context.rows_at(stage) + (box * context.tiling.block_m + row) * SWIZZLE_BYTES + swizzled * 16
                body.do("copy16", to, Pointer(source.key), op("where", present, start + position, 0) * 16, present)


class RowScales(_OwnRows):
    """A row's eight lanes hold eight of its scales in a row, which usually lie side by side in memory."""

    def __init__(self, context: Context, row_map: RowMap, piece: Piece, warp: Expr) -> None:
        super().__init__(context, row_map, piece, warp)
        self.per_step = K_TILE // self.source.scale_group_size
        self.steps = _ROW_LANES // self.per_step  # that one read lasts for
        self.held = self.body.array("held_scales", self.count, "uint32")

    def read(self, step: Expr, is_first: Expr) -> None:
        body, source, axis = self.body, self.source, self.context.plan.a_operands[0].along
        assert source.scale is not None
        with body.when(op("max", is_first, op("==", step % self.steps, 0))):
            last = (constant(axis.extent) - 1) // source.scale_group_size
            run = body.let("run", op("min", step // self.steps * _ROW_LANES + self.lane, last))
            with self.each_row(afresh=self.count > 4) as (number, row):
                places = {**self.row_map.places(self.rows, row), axis: run * source.scale_group_size}
                body.assign(body.at(self.held, number), substitute(source.scale, places), "uint32")

    def writes_in(self, step: Expr) -> Expr:
        """Whether this lane holds scales of that step."""
        return op("==", self.lane // self.per_step, step % self.steps)

    def write(self, stage: Expr, step: Expr) -> None:
        body, context = self.body, self.context
        in_chunks = context.tiling.family == "tcgen05" and context.instruction.scale
        with body.when(self.writes_in(step)), self.each_row() as (number, row):
            index = self.lane % self.per_step * context.tiling.block_m + row
            place = index // 128 * 128 + index % 32 * 4 + index // 32 % 4 if in_chunks else index
            body.do(
                "write_shared", context.scales_at(stage) + place * 4, Register(body.at(self.held, number), "uint32")
            )


def write_codes(
    context: Context, row_map: RowMap, piece: Piece, stage: Expr, step: Expr, thread: Expr, threads: int
) -> None:
    """Compute the rows' codes from wherever their bits lie, and put each in its place in a lane."""
    code = context.tensor_cores.source.code
    assert code is not None
    body, instruction, axis = context.body, context.instruction, context.plan.a_operands[0].along
    per_word, words = 32 // instruction.bits, K_TILE * instruction.bits // 32
    with body.loop("trip", op("cdiv", piece.rows.count * words, threads)) as trip:
        item = body.let("item", trip * threads + thread)
        row, index = body.let("line", item // words, context.tiling.block_m - 1), body.let("word", item % words)
        places, codes = row_map.places(piece.rows, row), Int(0)
        for element in range(per_word):
            depth = step * K_TILE + index * per_word + element
            value = guarded(simplify(op("<", depth, axis.extent)), substitute(code, {**places, axis: depth}))
            codes = word("deposit", codes, value, element * instruction.bits + instruction.shift(instruction.b_type))
        swizzled = body.let("swizzled", f"{body.text(index // 4)} ^ {body.text(row % 8)}", 7)
        body.do("write_shared", context.rows_at(stage) + row * SWIZZLE_BYTES + swizzled * 16 + index % 4 * 4, codes)
