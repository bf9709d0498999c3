"""The main loop for wgmma where A is its first operand, and both operands come from shared memory.

A thread then holds two rows of each MMA tile, so that it needs two of A's scales, where a swapped one needs them all.
"""

from __future__ import annotations

import itertools
import math

from garrison_dsl.plan.operands import OperandPlan
from garrison_dsl.plan.packing import PACKED_ROWS
from garrison_dsl.templates.compat import BufferLoad, PrimExpr, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.instruction import wgmma
from garrison_dsl.templates.cuda.mma import Mma, OwnKTiles
from garrison_dsl.templates.cuda.part_scales import Factors, Part, PartScales
from garrison_dsl.templates.cuda.pipeline import Pipeline
from garrison_dsl.templates.cuda.scale_ring import ScaleReader
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.declarations import Index
from garrison_dsl.templates.intrinsics import function


class UnswappedWgmma(Mma):
    def __init__(self, cta: Cta, pipeline: Pipeline) -> None:
        super().__init__(cta, pipeline)
        self.width = cta.stage.parts.rows if cta.stage.parts else cta.tiling.block_n
        self.wgmma = wgmma(cta.scope, cta.stage, self.width)
        self.ring = ScaleReader(cta) if cta.stage.scale_batch else None
        self.tiles = list(itertools.product(range(len(cta.stage.products)), range(cta.tiling.mma_tiles)))
        runs, firsts = range(cta.tiling.k_tile // cta.stage.run_length), range(0, cta.tiling.block_n, self.width)
        self.parts = [Part(run, *tile, first, self.width) for run in runs for tile in self.tiles for first in firsts]
        if cta.stage.parts and len(self.parts) > 1:
            self.stages.start_peeking()

    @property
    def has_spare_registers(self) -> bool:
        return False

    def _main_loop(self, unit: WorkUnit, own: OwnKTiles) -> None:
        """While one warpgroup promotes a part, the tensor cores work for another.

        That keeps them busy only if a warpgroup does nothing else between its parts, so all else is done during one.
        """
        promoting = self._loop_of_one_part if len(self.parts) == 1 else self._loop_of_several_parts
        (promoting if self.stage.parts else self._running_loop)(unit, own)

    @T.inline
    def _running_loop(self, unit: WorkUnit, own: OwnKTiles) -> None:
        """A K tile's products are issued before the last one's have finished."""
        ptx.fence_operands(self.sums[0], self.stage.accumulators)
        previous = T.alloc_var("int32", init=0)
        for i in T.serial(own.count):
            stage = self._acquire_fenced()
            ptx.wgmma_fence()
            for step in self._runs(self.tiling.k_tile)[0]:
                for number, (product, tile) in list(enumerate(self.tiles)):
                    self.wgmma(
                        self.sums[self.cta.acc_index(number, 0)], *self._operands(stage, step, product, tile, 0), 1
                    )
            ptx.wgmma_commit_group()
            ptx.wgmma_wait_group(1)
            self.stages.release_unfenced(previous, i > 0)
            previous = stage
            # ptxas can move reads of the accumulators above a wait that follows the loop, so the last pass waits.
            if i == own.count - 1:
                ptx.wgmma_wait_group(0)
                self.stages.release_unfenced(stage)
        ptx.wgmma_wait_group(0)
        ptx.fence_operands(self.sums[0], self.stage.accumulators)

    @T.inline
    def _loop_of_one_part(self, unit: WorkUnit, own: OwnKTiles) -> None:
        """A warpgroup waits for the next stage, and reads that stage's scales, while this one's part is multiplied."""
        scales, part = PartScales(self.cta, unit, self.parts), self.parts[0]
        next_stage = T.alloc_var("int32", init=0)
        next_entry = T.alloc_var("int32", init=0)
        if own.count > 0:
            next_stage = self._acquire_fenced()
            next_entry = self._entry(own.first)
            scales.read_shared(next_stage, next_entry)
        for i in T.serial(own.count):
            stage = next_stage
            entry = next_entry
            factors = scales.shared_factors()
            self._issue_part(stage, part)
            own_factors = scales.with_columns(factors[part], stage, entry, part)
            if i < own.count - 1:
                next_stage = self._acquire_fenced()
                next_entry = self._entry(own.number(i + 1))
            scales.fence()
            scales.read_shared(next_stage, next_entry)
            self._wait_for_part()
            self.stages.release_unfenced(stage)
            self._promote(part, own_factors)
        if self.ring is not None:
            self.ring.finish(unit)

    @T.inline
    def _loop_of_several_parts(self, unit: WorkUnit, own: OwnKTiles) -> None:
        """Such stages are few, so one is freed before the wait for the next. Its first part hides its scales."""
        scales, first, last = PartScales(self.cta, unit, self.parts), self.parts[0], self.parts[-1]
        for i in T.serial(own.count):
            stage = self._acquire_fenced()
            self._issue_part(stage, first)
            entry = self._entry(own.number(i))
            scales.read_shared(stage, entry)
            factors = scales.shared_factors()
            for part in self.parts:
                if part != first:
                    self._issue_part(stage, part)
                own_factors = scales.with_columns(factors[part], stage, entry, part)
                if part == last:
                    scales.fence()
                self._wait_for_part()
                if part == last:
                    self.stages.release_unfenced(stage)
                    self.stages.peek()
                self._promote(part, own_factors)
        if self.ring is not None:
            self.ring.finish(unit)

    def _entry(self, number: Index) -> Index:
        return 0 if self.ring is None else self.ring.entry(number)

    def _wait_for_part(self) -> None:
        ptx.wgmma_wait_group(0)
        ptx.fence_operands(self.sums[0], self.width // 2)

    def _issue_part(self, stage: Index, part: Part) -> None:
        steps = self._runs(self.stage.run_length)[part.run]
        ptx.wgmma_fence()
        for step in steps:
            operands = self._operands(stage, step, part.product, part.tile, part.first_column)
            self.wgmma(self.sums[0], *operands, step != steps[0])
        ptx.wgmma_commit_group()

    @T.inline
    def _promote(self, part: Part, factors: Factors) -> None:
        first = self.cta.acc_index(part.product * self.tiling.mma_tiles + part.tile, part.first_column // 8)
        for i in tuple(range(self.width // 2)):
            self.acc[first + i] += self._scaled(self.sums[i], factors[i // 2 % 2, i // 4 * 2 + i % 2])
        # Otherwise the compiler copies the sums, so as to put off their promotion.
        ptx.fence_operands(self.acc[first], self.width // 2)

    def _scaled(self, partial: PrimExpr, factors: list[PrimExpr]) -> PrimExpr:
        value = function("small_integer_to_float", "float32", partial) if self.instruction.sums_integers else partial
        return math.prod(factors, start=value)

    def _operands(self, stage: Index, step: int, product: int, tile: int, first: int) -> tuple[BufferLoad, BufferLoad]:
        def start(name: str, operand: OperandPlan, row: Index) -> BufferLoad:
            k, boxes = step * self.instruction.k, self.cta.smem[name]
            return boxes[stage, row // PACKED_ROWS, k, 0] if operand.is_mn_major else boxes[stage, 0, row, k]

        b = self.stage.products[product].b
        return start("a_smem", self.stage.a, self.cta.tile_start(tile)), start(f"b_codes{product}", b, first)
