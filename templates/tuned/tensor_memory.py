"""The main loop for tcgen05. Decoded weights go through shared memory, and the sums come back from tensor memory.

A warpgroup's two reps make one tile of 128 columns: rep r of warp w fills the tile's rows 32w + 16r onwards, which
are the lanes of tensor memory that this warp may read.
"""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.ir.lowered import Register, Var
from garrison_dsl.plan.packing import K_TILE, WARP_ROWS
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.multiply import MainLoop, OwnSteps
from garrison_dsl.templates.tuned.shared import SCALE_CHUNK_BYTES, SWIZZLE_BYTES, TILE_COLUMNS, tensor_columns
from garrison_dsl.templates.tuned.work import Piece

BARRIERS = 3  # of a warpgroup: one for each of its two tiles, which says that it is free, and one for its sums


def set_up(context: Context) -> None:
    """Before the block's first barrier."""
    body, tiling = context.body, context.tiling
    with (
        body.when(op("==", context.thread, 32)),
        body.loop("barrier", tiling.warpgroups * BARRIERS, "unroll") as number,
    ):
        body.do("barrier_init", _barrier(context, number), 1)
    with body.when(op("==", context.warp, 0)):
        body.do(
            "allocate_columns",
            _barrier(context, Int(tiling.warpgroups * BARRIERS)),
            tensor_columns(context.plan, tiling)[1],
        )
    body.do("fence_before_sync")


def _barrier(context: Context, number: Expr) -> Expr:
    return context.base + context.shared.tile_barriers + number * 8


class TensorMemoryLoop(MainLoop):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        body, self.group, self.gemms = self.body, context.warp // 4, range(len(context.plan.gemms))
        self.group_columns, self.allocated = tensor_columns(context.plan, context.tiling)
        body.do("fence_after_sync")
        self.origin = context.shared_integer(
            "columns", _barrier(context, Int(context.tiling.warpgroups * BARRIERS)), 1 << 24
        )
        self.filled, self.sums_phase = body.variable("tiles_filled", 0), body.variable("sums_phase", 0)

    def _steps(self, piece: Piece, own: OwnSteps) -> None:
        body, context, promotion = self.body, self.context, self.context.tensor_cores.promotion
        with self._each_step(own) as (i, stage):
            count = body.let("count", self.filled, 3)
            body.assign(self.filled, (count + 1) % 4)
            turn = count % 2
            tile_free = _barrier(context, self.group * BARRIERS + turn)
            body.do("barrier_wait", tile_free, 1 - count // 2)
            self._fill_tile(piece, stage, own.step(i), turn)
            runs = self._runs(promotion or K_TILE)
            for number, run in enumerate(runs):
                body.do("fence_before_sync")
                body.do("sync_group", self.group)
                with (
                    body.when(op("==", context.warp % 4, 0)),
                    body.block(f"if {body.call('elect', dtype='int32')} != 0"),
                ):
                    self._multiply(stage, turn, run, Int(0) if promotion else op(">", i, 0))
                    for barrier in [tile_free] * (run is runs[-1]) + [context.empty(stage)] * (not promotion):
                        body.do("arrive_when_multiplied", barrier)
                    with body.when(Int(1) if promotion else op("==", i, own.count - 1)):
                        body.do("arrive_when_multiplied", self._sums_ready)
                body.do("sync_warp")
                if promotion:
                    self._read_sums()
                    self.promoter.promote_all(piece, stage, number)
            # Without promotion, the first warp's arrival is the one that the tensor core makes.
            self._release(stage, 1 if promotion else op("!=", context.warp % 4, 0))
        if not promotion:
            with body.when(op(">", own.count, 0)):
                self._read_sums()

    def finish(self) -> None:
        body = self.body
        body.do("fence_before_sync")
        body.do("sync_consumers", self.context.tiling.consumers)
        with body.when(op("==", self.context.warp, 0)):
            body.do("fence_after_sync")
            body.do("free_columns", self.origin, self.allocated)

    @property
    def _sums_ready(self) -> Expr:
        return _barrier(self.context, self.group * BARRIERS + 2)

    def _tile(self, turn: Expr, gemm: int) -> Expr:
        """Each tile is followed by the chunk of its block scales."""
        shared = self.context.shared
        return self.context.base + shared.tiles + ((self.group * 2 + turn) * len(self.gemms) + gemm) * shared.tile_bytes

    def _column(self, offset: Expr | int) -> Expr:
        return self.origin + self.group * self.group_columns + offset

    def _fill_tile(self, piece: Piece, stage: Expr, step: Expr, turn: Expr) -> None:
        body, context, lane, decoder = self.body, self.context, self.context.lane, self.decoder
        for run in self._runs(context.tiling.block_k):
            decoder.decode(piece, stage, step, run)
            for gemm in self.gemms:
                with body.loop("rep", 2, "unroll") as rep, body.loop("register", 4 * len(run), "unroll") as offset:
                    number, row = offset + 4 * run.start, self._tile_row(rep, offset % 2)
                    swizzled = body.let("swizzled", f"{body.text(number // 2 % 8)} ^ {body.text(lane // 4)}", 7)
                    place = (number // 16 * TILE_COLUMNS + row) * SWIZZLE_BYTES + swizzled * 16 + lane % 4 * 4
                    value = Register(body.at(decoder.fragments, decoder.index(gemm * 2 + rep, number)), "uint32")
                    body.do("write_shared", self._tile(turn, gemm) + place, value)
        for gemm in self.gemms if self.instruction.scale else ():
            with body.loop("rep", 2, "unroll") as rep:
                words = decoder.read(context.plan.recipes[gemm].scales[0], piece, stage, gemm, rep)
                for which, scales in enumerate(words):
                    row = self._tile_row(rep, Int(which))
                    with body.when(op("==", lane % 4, 0)):
                        body.do(
                            "write_shared", self._scales_of_tile(turn, gemm) + row % 32 * 16 + row // 32 * 4, scales
                        )
        body.do("fence_async")

    def _tile_row(self, rep: Expr, which: Expr) -> Expr:
        return (self.context.warp % 4 * 2 + rep) * WARP_ROWS + which * 8 + self.context.lane // 4

    def _scales_of_tile(self, turn: Expr, gemm: int) -> Expr:
        return self._tile(turn, gemm) + TILE_COLUMNS * K_TILE * self.instruction.bits // 8

    def _multiply(self, stage: Expr, turn: Expr, instructions: range, accumulate: Expr) -> None:
        body, context, block_m = self.body, self.context, self.context.tiling.block_m
        body.do("fence_after_sync")
        chunks = -(-block_m // 128)
        scales = [
            self._column(len(self.gemms) * block_m + (turn * (len(self.gemms) + chunks) + n) * 4)
            for n in range(len(self.gemms) + 1)
        ]
        if self.instruction.scale:
            for gemm in self.gemms:
                body.do("copy_scales", scales[gemm], self._scales_of_tile(turn, gemm))
            for chunk in range(chunks):
                body.do("copy_scales", scales[-1] + 4 * chunk, context.scales_at(stage) + chunk * SCALE_CHUNK_BYTES)
        for number in instructions:
            rows = self._box(stage, number) // 16 + number % 4 * 2
            for gemm in self.gemms:
                weights = (self._tile(turn, gemm) + number // 4 * TILE_COLUMNS * SWIZZLE_BYTES) // 16 + number % 4 * 2
                scaling = (scales[gemm], scales[-1], number) if self.instruction.scale else ()
                body.do(
                    "mma",
                    self._column(gemm * block_m),
                    weights,
                    rows,
                    accumulate if number == instructions[0] else 1,
                    *scaling,
                )

    def _read_sums(self) -> None:
        body, context, block_m = self.body, self.context, self.context.tiling.block_m
        body.do("barrier_wait", self._sums_ready, self.sums_phase)
        body.assign(self.sums_phase, 1 - Var(self.sums_phase, 1))
        body.do("fence_after_sync")
        with body.loop("tile", self.decoder.tiles, "unroll") as tile, body.loop("band", block_m // 8, "unroll") as band:
            lanes = (context.warp % 4 * 2 + tile % 2) * WARP_ROWS
            address = self._column(tile // 2 * block_m + band * 8) + lanes * (1 << 16)
            body.do("read_sums", body.address(self.sums, tile * self.per_tile + band * 4, "w"), address)
        body.do("finish_reading_sums")
        self._pin(self.sums, context.accumulators)
