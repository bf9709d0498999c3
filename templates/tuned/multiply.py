"""The consumers' main loop, and the form of it for mma.sync."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import NamedTuple

from garrison_dsl.ir.expr import Expr, op
from garrison_dsl.ir.lowered import Register, word
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.tuned.context import Context, Ring
from garrison_dsl.templates.tuned.decode import Decoder
from garrison_dsl.templates.tuned.producer import threads_copy
from garrison_dsl.templates.tuned.promotion import Promoter, parts_of
from garrison_dsl.templates.tuned.shared import SWIZZLE_BYTES
from garrison_dsl.templates.tuned.work import Piece


def releasing_lanes(tiling: Tiling) -> int:
    """Every lane frees a stage, unless the tensor core may have to stand in for a warp.

    One lane after a warp barrier is as right, but racecheck reports it as a race.
    """
    return 1 if tiling.family == "tcgen05" else 32


class OwnSteps(NamedTuple):
    """Those of a piece's steps that fall to one team."""

    count: Expr
    step: Callable[[Expr], Expr]


class MainLoop:
    """`totals` gets the float32 sums. `sums` is what the instruction adds to: the same array, or a partial one."""

    def __init__(self, context: Context) -> None:
        self.context, self.body, self.instruction = context, context.body, context.instruction
        self.per_tile = context.tiling.block_m // 2
        self.ring, self.decoder = Ring(context, phase=0, stride=context.tiling.k_slices), Decoder(context)
        # How many steps other teams take before this one's next.
        self._turn = self.body.variable("turn", context.team) if context.tiling.k_slices > 1 else None
        self.totals = self.sums = self.body.array("acc", context.accumulators, "float32")
        if context.tensor_cores.promotion or self.instruction.sums_integers:
            dtype = "int32" if self.instruction.sums_integers else "float32"
            parts = parts_of(context.plan, context.tensor_cores, context.tiling)
            self.sums = self.body.array("partial_sums", parts.sums if parts else context.accumulators, dtype)
        self.promoter = Promoter(context, self.decoder, self.sums, self.totals)

    def write(self, piece: Piece) -> None:
        body, promotion = self.body, self.context.tensor_cores.promotion
        body.clear(self.totals if promotion else self.sums, self.context.accumulators)
        self._steps(piece, self._own_steps(piece))
        if not promotion and self.sums != self.totals:
            with body.loop("j", self.context.accumulators, "unroll") as j:
                body.line(f'{body.at(self.totals, j)} = T.cast({body.at(self.sums, j)}, "float32")')

    def finish(self) -> None:
        """After the block's last piece."""

    def _steps(self, piece: Piece, own: OwnSteps) -> None:
        raise NotImplementedError

    def _own_steps(self, piece: Piece) -> OwnSteps:
        """A stage belongs to one team, which sees all its laps."""
        body, teams = self.body, self.context.tiling.k_slices
        steps = body.let("live_steps", piece.steps * piece.rows.valid)
        if self._turn is None:
            return OwnSteps(steps, piece.step)
        turn = body.let("others", self._turn, teams - 1)
        count = body.let("own_steps", (steps + (teams - 1 - turn)) // teams)
        body.assign(self._turn, turn + count * teams - steps)
        return OwnSteps(count, lambda i: piece.step(turn + i * teams))

    @contextmanager
    def _each_step(self, own: OwnSteps) -> Generator[tuple[Expr, Expr]]:
        """A count of this team's steps, each with its full stage."""
        with self.body.loop("i", own.count) as i:
            stage, phase = self.ring.take()
            self._await(stage, phase)
            yield i, stage

    def _await(self, stage: Expr, phase: Expr) -> None:
        self.body.do("barrier_wait", self.context.full(stage), phase)
        if self.context.tiling.family == "wgmma" and threads_copy(self.context.tensor_cores):
            self.body.do("fence_async")

    def _runs(self, depth: int) -> list[range]:
        """A stage's instructions, in runs that cover `depth` products."""
        count = depth // self.instruction.k
        return [range(first, first + count) for first in range(0, K_TILE // self.instruction.k, count)]

    def _box(self, stage: Expr, instruction: int) -> Expr:
        """Where the rows that an instruction reads start."""
        return self.context.rows_at(stage) + instruction // 4 * self.context.tiling.block_m * SWIZZLE_BYTES

    def _release(self, stage: Expr, wanted: Expr | int = 1) -> None:
        """A load from shared memory can still be queued when the arrival lands, and the next copy can overtake it."""
        if self.context.plan.request.target.has_tma:
            self.body.do("fence_async")
        self._arrive(stage, wanted)

    def _arrive(self, stage: Expr, wanted: Expr | int = 1) -> None:
        lanes = releasing_lanes(self.context.tiling)
        if lanes == 1:
            self.body.do("sync_warp")
        with self.body.when(op("<", self.context.lane, lanes) * wanted):
            self.body.do("barrier_arrive", self.context.empty(stage))

    def _pin(self, array: str, count: int, first: Expr | int = 0) -> None:
        self.body.do("pin_registers", self.body.address(array, first), count)


class WarpLoop(MainLoop):
    """Each warp multiplies by itself, with both operands in its registers."""

    def _steps(self, piece: Piece, own: OwnSteps) -> None:
        body, context, promotion = self.body, self.context, self.context.tensor_cores.promotion
        with self._each_step(own) as (i, stage):
            undecoded = self._runs(context.tiling.block_k)
            for number, run in enumerate(self._runs(promotion or context.tiling.block_k)):
                while undecoded and undecoded[0].start < run.stop:
                    self.decoder.decode(piece, stage, own.step(i), undecoded.pop(0))
                if promotion:
                    body.clear(self.sums, context.accumulators)
                self._multiply(piece, stage, run)
                if promotion:
                    self.promoter.promote_all(piece, stage, number)
            self._release(stage)

    def _multiply(self, piece: Piece, stage: Expr, instructions: range) -> None:
        body, decoder, lane, block_m = self.body, self.decoder, self.context.lane, self.context.tiling.block_m
        weight_scales = {
            number: self._weight_scales(piece, stage, number) for number in instructions if self.instruction.scale
        }
        for pair in sorted({number // 2 for number in instructions}):
            swizzled = body.let("swizzled", f"{body.text(lane // 8 + pair % 2 * 4)} ^ {body.text(lane % 8)}", 7)
            with body.loop("band", block_m // 8, "unroll") as band:
                rows = body.array("row_fragments", 4, "uint32")
                address = self._box(stage, 2 * pair) + (band * 8 + lane % 8) * SWIZZLE_BYTES + swizzled * 16
                body.do("load_matrices", body.address(rows, access="w"), address)
                for number in (each for each in instructions if each // 2 == pair):
                    row_scales = self._row_scales(stage, number, band, rows) if weight_scales else None
                    with body.loop("tile", decoder.tiles, "unroll") as tile:
                        scales = (body.at(weight_scales[number], tile), row_scales) if row_scales else ()
                        sums = body.address(self.sums, tile * self.per_tile + band * 4)
                        weights = body.address(decoder.fragments, decoder.index(tile, number * 4), "r")
                        body.do("mma", sums, weights, body.address(rows, number % 2 * 2, "r"), *scales)

    def _weight_scales(self, piece: Piece, stage: Expr, number: int) -> str:
        """A word for each tile. Of the four lanes that share two rows, the first two hand in one row's each."""
        body, context, reps = self.body, self.context, self.context.tiling.mma_tiles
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
