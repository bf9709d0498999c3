"""The main loop for wgmma where partial sums are promoted.

A warpgroup multiplies nothing while it promotes, so all else that it has to do is done while it waits for a product.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.multiply import OwnSteps
from garrison_dsl.templates.tuned.promotion import Part, Parts
from garrison_dsl.templates.tuned.warpgroup import WarpgroupLoop
from garrison_dsl.templates.tuned.work import Piece

Pending = tuple[Part, Callable[[], None]]  # a part that is being multiplied, and what promotes it


class PromotingLoop(WarpgroupLoop):
    def __init__(self, context: Context, parts: Parts) -> None:
        super().__init__(context)
        self.parts, self.decodes = parts, self._runs(context.tiling.block_k)

    def _steps(self, piece: Piece, own: OwnSteps) -> None:
        if self.parts.looks_ahead:
            self._steps_that_look_ahead(piece, own)
        elif self.context.tensor_cores.source.scale is not None and self.parts.rows_ahead < self.parts.rows:
            self._steps_that_read_late(piece, own)
        else:
            with self._each_step(own) as (i, stage):
                last = self._start_parts(piece, stage, own.step(i))
                self._fence_scales()
                self._promote(last, pending=0, freed=stage)

    def _steps_that_look_ahead(self, piece: Piece, own: OwnSteps) -> None:
        body, current = self.body, self.body.variable("current_stage", 0)
        # The last group can run on unless it reads the registers that are filled next.
        pending = int(self.decoder.tiles > 1 or len(self.decodes) > 1)

        def begin(step: Expr) -> None:
            stage, phase = self.ring.take()
            body.assign(current, stage)
            self._await(stage, phase)
            body.do("wgmma_wait", pending)
            self.decoder.decode(piece, stage, step, self.decodes[0], 0)

        with body.when(op(">", own.count, 0)):
            begin(own.step(Int(0)))
        with body.loop("i", own.count) as i:
            stage, step = body.let("stage", current, self.context.tiling.stages - 1), own.step(i)
            last = self._start_parts(piece, stage, step)
            self._fence_scales()
            with body.when(op("<", i, own.count - 1)):
                begin(own.step(i + 1))
            self._promote(last, pending=0, freed=stage)

    def _steps_that_read_late(self, piece: Piece, own: OwnSteps) -> None:
        """Scales are read until a step ends. A fence there would stall, so the stage is freed during the next step."""
        body, held = self.body, self.body.variable("held_stage", -1)

        def release() -> None:
            stage = body.let("finished", held, self.context.tiling.stages - 1, -1)
            self._release(stage, op(">=", stage, 0))

        with self._each_step(own) as (i, stage):
            self._promote(self._start_parts(piece, stage, own.step(i), release), pending=0)
            body.assign(held, stage)
        release()

    def _start_parts(
        self, piece: Piece, stage: Expr, step: Expr, during_first: Callable[[], None] = lambda: None
    ) -> Pending:
        """Promotes all but the last. With two sets of partial sums, one is promoted while the other is multiplied."""
        context, parts, tiles = self.context, self.parts, range(self.decoder.tiles)
        decoded = {(0, self.decodes[0])} if parts.looks_ahead else set()
        runs, starts = (
            self._runs(context.tensor_cores.promotion or K_TILE),
            range(0, context.tiling.block_m, parts.rows),
        )
        flying: list[Pending] = []
        for turn, (run, tile, start) in enumerate(itertools.product(runs, tiles, starts)):
            if flying and parts.sets == 1:
                self._promote(flying.pop(), pending=0)
            part = Part(range(tile, tile + 1), range(start, start + parts.rows), turn % parts.sets * parts.rows // 2)
            groups = self._decode_and_issue(piece, stage, step, run, part, decoded)
            flying.append((part, self.promoter.prepare(piece, stage, runs.index(run), part, parts.rows_ahead)))
            if turn == 0:
                during_first()
            if len(flying) == 2:
                self._promote(flying.pop(0), pending=groups)
        return flying[0]

    def _decode_and_issue(
        self, piece: Piece, stage: Expr, step: Expr, run: range, part: Part, decoded: set[tuple[int, range]]
    ) -> int:
        """Each instruction starts as soon as its weights are decoded. Returns how many groups that made."""
        tile, needed = part.tiles[0], [each for each in self.decodes if set(each) & set(run)]
        for each in needed:
            if (tile, each) not in decoded:
                decoded.add((tile, each))
                self.decoder.decode(piece, stage, step, each, tile)
            group = range(max(each.start, run.start), min(each.stop, run.stop))
            self._issue(stage, group, part, restart=group.start == run.start)
        return len(needed)

    def _fence_scales(self) -> None:
        """Any other load from the stage feeds a wgmma, and so has landed once that has finished."""
        if self.context.tensor_cores.source.scale is not None or any(each.scales for each in self.context.plan.recipes):
            self.body.do("fence_async")

    def _promote(self, flying: Pending, pending: int, freed: Expr | None = None) -> None:
        part, promote = flying
        self.body.do("wgmma_wait", pending)
        self._pin(self.sums, part.size, part.first)
        if freed is not None:
            self._arrive(freed)
        promote()
