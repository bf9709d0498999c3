"""The main loop for wgmma, which runs on while its warpgroup decodes."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, op
from garrison_dsl.templates.tuned.multiply import MainLoop, OwnSteps
from garrison_dsl.templates.tuned.promotion import Part
from garrison_dsl.templates.tuned.shared import SWIZZLE_BYTES
from garrison_dsl.templates.tuned.work import Piece


class WarpgroupLoop(MainLoop):
    def _steps(self, piece: Piece, own: OwnSteps) -> None:
        context = self.context
        self._pin(self.sums, context.accumulators)  # or the compiler may clear them after the first fence
        if context.tiling.k_slices > 1:
            self._pausing_steps(piece, own)
        else:
            self._running_steps(piece, own)

    def _running_steps(self, piece: Piece, own: OwnSteps) -> None:
        """One run is decoded while the tensor cores still read the one before, even if that is in another stage.

        A stage is released with no fence, because every load from it has fed a wgmma that is known to have finished.
        """
        body, tiling, runs = self.body, self.context.tiling, self._runs(self.context.tiling.block_k)
        previous = body.variable("previous_stage", 0)
        with self._each_step(own) as (i, stage):
            for run in runs:
                self.decoder.decode(piece, stage, own.step(i), run)
                self._issue(stage, run, self._whole)
                body.do("wgmma_wait", int(len(runs) > 1))
                if run is runs[0]:
                    self._arrive(body.let("finished", previous, tiling.stages - 1), op(">", i, 0))
            body.assign(previous, stage)
            # ptxas can move reads of the sums above a wait that follows the loop, so the last pass waits itself.
            with body.when(op("==", i, own.count - 1)):
                body.do("wgmma_wait", 0)
                self._arrive(stage)
        self._finish_all()

    def _pausing_steps(self, piece: Piece, own: OwnSteps) -> None:
        """Each step ends with its last product, so its stage is free at once. Another team fills the pause."""
        with self._each_step(own) as (i, stage):
            for run in self._runs(self.context.tiling.block_k):
                self.decoder.decode(piece, stage, own.step(i), run)
                self._issue(stage, run, self._whole)
            self._finish_all()
            self._arrive(stage)

    @property
    def _whole(self) -> Part:
        return Part(range(self.decoder.tiles), range(self.context.tiling.block_m))

    def _finish_all(self) -> None:
        self.body.do("wgmma_wait", 0)
        self._pin(self.sums, self.context.accumulators)

    def _issue(self, stage: Expr, instructions: range, part: Part, restart: bool = False) -> None:
        body, decoder, first_tile = self.body, self.decoder, part.tiles.start
        with body.loop("tile", len(part.tiles), "unroll") as tile:
            self._pin(
                decoder.fragments, 4 * len(instructions), decoder.index(tile + first_tile, 4 * instructions.start)
            )
        body.do("wgmma_fence")
        for number in instructions:
            rows = (self._box(stage, number) + part.rows.start * SWIZZLE_BYTES) // 16 + number % 4 * 2
            with body.loop("tile", len(part.tiles), "unroll") as tile:
                sums = body.address(self.sums, tile * (len(part.rows) // 2) + part.first)
                weights = body.address(decoder.fragments, decoder.index(tile + first_tile, number * 4), "r")
                body.do("mma", sums, weights, rows, int(not restart or number != instructions[0]))
        body.do("wgmma_commit")
