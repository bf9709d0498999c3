"""The main loop for wgmma, which runs on while its warpgroup decodes or promotes."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from garrison_dsl.ir.expr import Expr, op
from garrison_dsl.ir.packing import BLOB_DEPTH
from garrison_dsl.templates.tuned.multiply import MainLoop
from garrison_dsl.templates.tuned.promotion import Part, Parts, parts_of
from garrison_dsl.templates.tuned.shared import SWIZZLE_BYTES
from garrison_dsl.templates.tuned.work import Piece


class WarpgroupLoop(MainLoop):
    def _steps(self, piece: Piece, steps: Expr) -> None:
        context = self.context
        if parts := parts_of(context.plan, context.tuned, context.tiling):
            with self._each_step(steps) as (i, stage):
                self._promoting_step(piece, stage, piece.first_step + i, parts)
            return
        self._pin(self.sums, context.accumulators)  # or the compiler may clear them after the first fence
        if context.tiling.teams > 1:
            self._pausing_steps(piece, steps)
        else:
            self._running_steps(piece, steps)

    def _running_steps(self, piece: Piece, steps: Expr) -> None:
        """One run is decoded while the tensor cores still read the one before, even if that is in another stage.

        A stage is released with no fence, because every load from it has fed a wgmma that is known to have finished.
        """
        body, tiling, runs = self.body, self.context.tiling, self._runs(self.context.tiling.block_k)
        previous = body.variable("previous_stage", 0)
        with self._each_step(steps) as (i, stage):
            for run in runs:
                self.decoder.decode(piece, stage, piece.first_step + i, run)
                self._issue(stage, run, self._whole)
                body.do("wgmma_wait", int(len(runs) > 1))
                if run is runs[0]:
                    self._arrive(body.let("finished", previous, tiling.stages - 1), op(">", i, 0))
            body.assign(previous, stage)
            # ptxas can move reads of the sums above a wait that follows the loop, so the last pass waits itself.
            with body.when(op("==", i, steps - 1)):
                body.do("wgmma_wait", 0)
                self._arrive(stage)
        self._finish_all()

    def _pausing_steps(self, piece: Piece, steps: Expr) -> None:
        """Each step ends with its last product, so its stage is free at once. Another team fills the pause."""
        with self._each_step(steps) as (i, stage):
            for run in self._runs(self.context.tiling.block_k):
                self.decoder.decode(piece, stage, piece.first_step + i, run)
                self._issue(stage, run, self._whole)
            self._finish_all()
            self._arrive(stage)

    @property
    def _whole(self) -> Part:
        return Part(range(self.decoder.tiles), range(self.context.tiling.block_m))

    def _finish_all(self) -> None:
        self.body.do("wgmma_wait", 0)
        self._pin(self.sums, self.context.accumulators)

    def _promoting_step(self, piece: Piece, stage: Expr, step: Expr, parts: Parts) -> None:
        """With two sets of partial sums, one part is promoted while the next is multiplied."""
        context, tiles, rows = self.context, range(self.decoder.tiles), parts.rows
        undecoded = [self._runs(context.tiling.block_k) for _ in tiles]
        runs, starts = self._runs(context.tuned.promotion or BLOB_DEPTH), range(0, context.tiling.block_m, rows)
        flying: list[tuple[Part, Callable[[], None]]] = []
        for turn, (run, tile, start) in enumerate(itertools.product(runs, tiles, starts)):
            part = Part(range(tile, tile + 1), range(start, start + rows), turn % parts.sets * rows // 2)
            groups = self._decode_and_issue(piece, stage, step, run, part, undecoded[tile])
            flying.append((part, self.promoter.prepare(piece, stage, runs.index(run), part, parts.reads_ahead)))
            if len(flying) == parts.sets:
                self._promote(*flying.pop(0), pending=groups * (parts.sets > 1))
        for each in flying:
            self._promote(*each, pending=0)
        self._release(stage)

    def _decode_and_issue(
        self, piece: Piece, stage: Expr, step: Expr, run: range, part: Part, undecoded: list[range]
    ) -> int:
        """Each instruction starts as soon as its weights are decoded. Returns how many groups that made."""
        first, groups = run.start, 0
        while first < run.stop:
            if undecoded and undecoded[0].start <= first:
                self.decoder.decode(piece, stage, step, undecoded.pop(0), part.tiles[0])
            stop = min(undecoded[0].start, run.stop) if undecoded else run.stop
            self._issue(stage, range(first, stop), part, restart=first == run.start)
            first, groups = stop, groups + 1
        return groups

    def _promote(self, part: Part, promote: Callable[[], None], pending: int) -> None:
        self.body.do("wgmma_wait", pending)
        self._pin(self.sums, part.size, part.first)
        promote()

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
