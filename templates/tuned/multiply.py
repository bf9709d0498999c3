"""The consumers' main loop, for the instructions that take the weights from registers."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.ir.lowered import Register, real, word
from garrison_dsl.ir.packing import BLOB_DEPTH
from garrison_dsl.ir.plan import product
from garrison_dsl.templates.tuned.context import Context, Ring
from garrison_dsl.templates.tuned.decode import Decoder
from garrison_dsl.templates.tuned.producer import threads_copy
from garrison_dsl.templates.tuned.shared import SWIZZLE_BYTES
from garrison_dsl.templates.tuned.work import Piece


class MainLoop:
    """`totals` gets the float32 sums. `sums` is what the instruction adds to: the same array, or a partial one."""

    def __init__(self, context: Context) -> None:
        self.context, self.body, self.instruction = context, context.body, context.instruction
        self.asynchronous = self.instruction.family == "wgmma"
        self.per_tile = context.tiling.block_m // 2
        self.ring, self.decoder = Ring(context, phase=0), Decoder(context)
        self.totals = self.sums = self.body.array("acc", context.accumulators, "float32")
        if context.tuned.promotion or self.instruction.sums_integers:
            dtype = "int32" if self.instruction.sums_integers else "float32"
            self.sums = self.body.array("partial_sums", context.accumulators, dtype)

    def write(self, piece: Piece) -> None:
        body, context, promotion = self.body, self.context, self.context.tuned.promotion
        body.clear(self.totals if promotion else self.sums, context.accumulators)
        steps = body.let("live_steps", piece.steps * piece.rows.valid)
        previous = body.variable("previous_stage", 0) if self.asynchronous and not promotion else ""
        with body.loop("i", steps) as i:
            stage, phase = self.ring.take()
            body.do("barrier_wait", context.full(stage), phase)
            if self.asynchronous and threads_copy(context.tuned):
                body.do("fence_async")
            step = piece.first_step + i
            if promotion:
                self._promoting_step(piece, stage, step, promotion)
            else:
                self._plain_step(piece, stage, step, i, steps, previous)
        if self.asynchronous and not promotion:
            body.do("wgmma_wait", 0)
            self._pin(self.sums, context.accumulators)
        if not promotion:
            self._convert_sums()

    def finish(self) -> None:
        """After the block's last piece."""

    def _convert_sums(self) -> None:
        body = self.body
        if self.sums != self.totals:
            with body.loop("j", self.context.accumulators, "unroll") as j:
                body.line(f'{body.at(self.totals, j)} = T.cast({body.at(self.sums, j)}, "float32")')

    def _runs(self, depth: int) -> list[range]:
        """A stage's instructions, in runs that cover `depth` products."""
        count = depth // self.instruction.k
        return [range(first, first + count) for first in range(0, BLOB_DEPTH // self.instruction.k, count)]

    def _plain_step(self, piece: Piece, stage: Expr, step: Expr, i: Expr, steps: Expr, previous: str) -> None:
        """With wgmma, one run is decoded while the tensor cores still read the one before."""
        body, runs = self.body, self._runs(self.context.tiling.block_k)
        for run in runs:
            self.decoder.decode(piece, stage, step, run)
            self._issue(piece, stage, run, restart=False)
            if self.asynchronous:
                body.do("wgmma_wait", int(len(runs) > 1))
                if run is runs[0]:
                    self._release(body.let("finished", previous, self.context.tiling.stages - 1), op(">", i, 0))
        if not self.asynchronous:
            self._release(stage)
            return
        body.assign(previous, stage)
        # ptxas can move reads of the sums above a wait that follows the loop, so the last pass waits itself.
        with body.when(op("==", i, steps - 1)):
            body.do("wgmma_wait", 0)
            self._release(stage)

    def _promoting_step(self, piece: Piece, stage: Expr, step: Expr, promotion: int) -> None:
        undecoded = self._runs(self.context.tiling.block_k)
        for number, run in enumerate(self._runs(promotion)):
            while undecoded and undecoded[0].start < run.stop:
                self.decoder.decode(piece, stage, step, undecoded.pop(0))
            self._issue(piece, stage, run, restart=True)
            if self.asynchronous:
                self.body.do("wgmma_wait", 0)
                self._pin(self.sums, self.context.accumulators)
            self._promote(piece, stage, number, number * promotion)
        self._release(stage)

    def _issue(self, piece: Piece, stage: Expr, instructions: range, restart: bool) -> None:
        body, context, decoder = self.body, self.context, self.decoder
        block_m = context.tiling.block_m

        def operands(tile: Expr, number: int, first: Expr | int = 0) -> tuple[str, str]:
            index = decoder.index(tile, number * 4)
            return body.address(self.sums, tile * self.per_tile + first), body.address(decoder.fragments, index, "r")

        def box(number: int) -> Expr:
            return context.rows_at(stage) + number // 4 * block_m * SWIZZLE_BYTES

        if self.asynchronous:
            with body.loop("tile", decoder.tiles, "unroll") as tile:
                self._pin(decoder.fragments, 4 * len(instructions), decoder.index(tile, 4 * instructions.start))
            body.do("wgmma_fence")
            for number in instructions:
                with body.loop("tile", decoder.tiles, "unroll") as tile:
                    accumulate = not restart or number != instructions[0]
                    body.do("mma", *operands(tile, number), box(number) // 16 + number % 4 * 2, int(accumulate))
            body.do("wgmma_commit")
            return
        if restart:
            body.clear(self.sums, context.accumulators)
        lane = context.lane
        weight_scales = {
            number: self._weight_scales(piece, stage, number) for number in instructions if self.instruction.scale
        }
        for pair in sorted({number // 2 for number in instructions}):
            swizzled = body.let("swizzled", f"{body.text(lane // 8 + pair % 2 * 4)} ^ {body.text(lane % 8)}", 7)
            with body.loop("band", block_m // 8, "unroll") as band:
                rows = body.array("row_fragments", 4, "uint32")
                address = box(2 * pair) + (band * 8 + lane % 8) * SWIZZLE_BYTES + swizzled * 16
                body.do("load_matrices", body.address(rows, access="w"), address)
                for number in (each for each in instructions if each // 2 == pair):
                    row_scales = self._row_scales(stage, number, band, rows) if weight_scales else None
                    with body.loop("tile", decoder.tiles, "unroll") as tile:
                        scales = (body.at(weight_scales[number], tile), row_scales) if row_scales else ()
                        body.do(
                            "mma", *operands(tile, number, band * 4), body.address(rows, number % 2 * 2, "r"), *scales
                        )

    def _weight_scales(self, piece: Piece, stage: Expr, number: int) -> str:
        """A word for each tile. Of the four lanes that share two rows, the first two hand in one row's each."""
        body, context, reps = self.body, self.context, self.context.tiling.reps
        words = body.array("weight_scales", self.decoder.tiles, "uint32")
        for gemm, recipe in enumerate(context.plan.recipes):
            with body.loop("rep", reps, "unroll") as rep:
                both = self.decoder.read(recipe.scales[number], piece, stage, gemm, rep)
                own = word("permute", *both, context.lane % 2 * 0x4444 + 0x3210)
                body.assign(body.at(words, gemm * reps + rep), own, "uint32")
        return words

    def _row_scales(self, stage: Expr, number: int, band: Expr, rows: str) -> Expr:
        """The instruction ignores a scale's sign, so a negative one is moved onto the FP4 codes that it covers."""
        body, context, block = self.body, self.context, self.instruction.scale
        array, row = (
            body.array("row_scales", 1, "uint32"),
            number * context.tiling.block_m + band * 8 + context.lane // 4,
        )
        body.do("read_shared", body.address(array, access="w"), context.scales_at(stage) + row * 4, 4)
        scales = Register(f"{array}[0]", "uint32")
        if not block or not block.type.signed:
            return scales
        for half in range(2):
            signs = word("permute", scales, 0, (context.lane % 4 // 2 + 2 * half + 8) * 0x1111)
            codes = body.at(rows, number % 2 * 2 + half)
            body.assign(codes, word("flip", Register(codes, "uint32"), word("and_or", signs, 0x88888888, 0)), "uint32")
        return word("and_or", scales, 0x7F7F7F7F, 0)

    def _promote(self, piece: Piece, stage: Expr, run: int, depth: int) -> None:
        body, context, tiling, source = self.body, self.context, self.context.tiling, self.context.tuned.source
        column_scales = {}
        for gemm in range(len(context.plan.gemms)):
            for rep in range(tiling.reps):
                promoted = context.plan.recipes[gemm].scales
                scales = self.decoder.read(promoted[run], piece, stage, gemm, Int(rep)) if promoted else ()
                column_scales[gemm * tiling.reps + rep] = [
                    Register(body.variable("scale", s, "float32")) for s in scales
                ]
        with body.loop("band", tiling.block_m // 8, "unroll") as band:
            row_scales = []
            if source.scale is not None:
                pair = body.array("row_scales", 2, "uint32")
                row = depth // source.scale_grain * tiling.block_m + band * 8 + context.lane % 4 * 2
                body.do("read_shared", body.address(pair, access="w"), context.scales_at(stage) + row * 4, 8)
                row_scales = [real("as_float", Register(f"{pair}[{i}]", "uint32")) for i in range(2)]
            for tile, scales in column_scales.items():
                for which, row in ((0, 0), (0, 1), (1, 0), (1, 1)):
                    index = band * 4 + tile * self.per_tile + which * 2 + row
                    part: Expr = Register(body.at(self.sums, index))
                    if self.instruction.sums_integers:
                        part = real("small_integer_to_float", Register(body.at(self.sums, index), "int32"))
                    scaled = product(part, *scales[which : which + 1], *row_scales[row : row + 1])
                    body.line(f"{body.at(self.totals, index)} += {body.text(scaled)}")

    def _release(self, stage: Expr, wanted: Expr | int = 1) -> None:
        """A load from shared memory can still be queued when the arrival lands, and the next copy can overtake it.

        So there is a fence, except where every load has fed a wgmma that is known to have finished.
        """
        if not self.asynchronous or self.context.tuned.promotion:
            if self.context.plan.request.target.bulk_copies:
                self.body.do("fence_async")
            self.body.do("sync_warp")
        with self.body.when(op("==", self.context.lane, 0) * wanted):
            self.body.do("barrier_arrive", self.context.empty(stage))

    def _pin(self, array: str, count: int, first: Expr | int = 0) -> None:
        self.body.do("pin_registers", self.body.address(array, first), count)
