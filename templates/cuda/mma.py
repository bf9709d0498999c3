"""What every MMA family offers the GEMM: float32 accumulators, and a main loop that fills them for a work unit."""

from __future__ import annotations

from dataclasses import dataclass

from garrison_dsl.plan.stages import TensorCoreStage
from garrison_dsl.templates.compat import T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.decoder import Decoder, Steps
from garrison_dsl.templates.cuda.pipeline import Pipeline
from garrison_dsl.templates.cuda.promotion import Promoter
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.declarations import Index, clear, divide, local, variable


@dataclass(frozen=True)
class OwnKTiles:
    """Those of a work unit's K tiles that fall to one K slice."""

    unit: WorkUnit
    count: Index
    first: Index = 0
    stride: int = 1

    def number(self, own_number: Index) -> Index:
        """Among all of the work unit's K tiles."""
        return self.first + own_number * self.stride

    def __getitem__(self, own_number: Index) -> Index:
        return self.unit.k_tile(self.number(own_number))


class Mma:
    """`acc` gets the float32 sums. `sums` is what the instruction adds to: the same array, or a partial one."""

    # With more accumulators than this, values that live across the main loop would spill.
    most_accumulators_to_prefetch = 64

    def __init__(self, cta: Cta, pipeline: Pipeline) -> None:
        self.cta, self.stage, self.tiling, self.instruction = cta, cta.stage, cta.tiling, cta.stage.instruction
        stage = cta.stage
        if stage.tmem is None or stage.promotion:
            self.stages = pipeline.consumer(cta)
        # How many K tiles the other slices take before this one's next.
        self._turn = variable("turn", cta.k_slice) if stage.tiling.k_slices > 1 else None
        self.acc = self.sums = local("acc", (stage.accumulators,), "float32")
        if stage.promotion or self.instruction.sums_integers:
            count = stage.parts.accumulators if stage.parts else stage.accumulators
            self.sums = local("partial", (count,), "int32" if self.instruction.sums_integers else "float32")

    @classmethod
    def arrivals(cls, stage: TensorCoreStage) -> int:
        """Every lane frees a stage. One lane after a warp barrier is as right, but racecheck reports that as a race."""
        return stage.tiling.slice_threads

    @staticmethod
    def set_up(cta: Cta) -> None:
        """All threads come here, before the CTA's first barrier."""

    @property
    def has_spare_registers(self) -> bool:
        return self.stage.accumulators <= (32 if self.stage.promotion else self.most_accumulators_to_prefetch)

    @T.inline
    def multiply(self, unit: WorkUnit) -> None:
        clear(self.sums if self.stage.promotion is None else self.acc)
        self._main_loop(unit, self._own_k_tiles(unit))
        if self.stage.promotion is None and self.instruction.sums_integers:
            for i in T.unroll(self.stage.accumulators):
                self.acc[i] = T.cast(self.sums[i], "float32")

    def finish(self) -> None:
        """After the CTA's last work unit."""

    def _main_loop(self, unit: WorkUnit, own: OwnKTiles) -> None:
        raise NotImplementedError

    @T.inline
    def _own_k_tiles(self, unit: WorkUnit) -> OwnKTiles:
        live, slices = unit.k_tiles * unit.rows.valid, self.tiling.k_slices
        if self._turn is None:
            return OwnKTiles(unit, live)
        others = self._turn[0]
        own_count = divide(live + (slices - 1) - others, slices)
        self._turn[0] = others + own_count * slices - live
        return OwnKTiles(unit, own_count, others, slices)

    def _acquire_fenced(self) -> Index:
        """wgmma reads A through the async proxy, so what threads have copied needs a fence first."""
        stage = self.stages.acquire()
        if self.stage.a.copy != "TMA":
            ptx.fence_proxy_async()
        return stage

    def _runs(self, length: int) -> list[Steps]:
        return runs_of(self.stage, length)


def runs_of(stage: TensorCoreStage, length: int) -> list[Steps]:
    """A K tile's instructions, in runs that each cover `length` positions along K."""
    count, steps = length // stage.instruction.k, stage.tiling.k_tile // stage.instruction.k
    return [tuple(range(first, first + count)) for first in range(0, steps, count)]


class DecodingMma(Mma):
    """The operands are swapped, and B is decoded in registers."""

    def __init__(self, cta: Cta, pipeline: Pipeline) -> None:
        super().__init__(cta, pipeline)
        self.decoder = Decoder(cta)
        self.promoter = Promoter(cta, self.decoder.read, self.sums, self.acc)
