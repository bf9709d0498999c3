"""The pipeline between producers and consumers: a full and an empty mbarrier for each stage of shared memory."""

from __future__ import annotations

from typing import Any

from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates import intrinsics as ops
from garrison_dsl.templates.compat import Buffer, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.declarations import Index, variable


class Pipeline:
    def __init__(self, cta: Cta) -> None:
        self.cta, self.stages = cta, cta.tiling.stages
        self.full, self.empty = cta.smem["mbar_full"], cta.smem["mbar_empty"]
        self.multicasts = cta.tiling.cluster > 1 and not cta.tiling.is_pair
        self.uses_async_proxy = any(
            each.copy in ("TMA", "bulk copy") for each in (cta.stage.a, cta.stage.products[0].b)
        )

    @T.inline
    def init(self, full_arrivals: int, empty_arrivals: int) -> None:
        """`sync` must follow. With multicast, each warp of the other CTA's consumers frees a stage too."""
        others = self.cta.tiling.slice_threads // WARP if self.multicasts else 0
        if self.cta.tid == WARP:
            for stage in T.unroll(self.stages):
                ptx.mbarrier_init(self.full[stage], full_arrivals)
                ptx.mbarrier_init(self.empty[stage], empty_arrivals + others)
            if self.uses_async_proxy:
                ptx.fence_proxy_async()

    def sync(self) -> None:
        (ptx.barrier_cluster_sync if self.cta.tiling.cluster > 1 else ops.sync_block)()

    def producer(self, cta: Cta) -> PipelineEnd:
        """Every stage starts out empty, so the first waits are for the phase before the first, and pass at once."""
        stride = 1 if cta.tiling.producers else cta.tiling.k_slices  # consumers load only their own slice's stages
        return PipelineEnd(self.empty, self.stages, cta.k_slice, stride, phase=1)

    def consumer(self, cta: Cta) -> Consumer:
        return Consumer(self, cta)


class PipelineEnd:
    """A role's place in the pipeline. It takes every `stride`th stage, and its phase flips each time that it wraps."""

    def __init__(self, mbarriers: Buffer, stages: int, first: Index, stride: int, phase: int) -> None:
        self._mbarriers, self._stages, self._stride = mbarriers, stages, stride
        self._stage, self._phase = variable("next_stage", first), variable("next_phase", phase)
        self._is_ready: Buffer | None = None

    @T.inline
    def acquire(self) -> Index:
        """Wait for the next stage."""
        stage = self._stage[0]
        phase = self._phase[0]
        wraps = stage >= self._stages - self._stride
        self._stage[0] = T.Select(wraps, stage - self._stages, stage) + self._stride
        self._phase[0] = T.Select(wraps, 1 - phase, phase)
        if self._is_ready is None or self._is_ready[0] == 0:
            ptx.mbarrier_wait(self._mbarriers[stage], phase)
        return stage

    def start_peeking(self) -> None:
        """From here on, `peek` must come between any two calls of `acquire`."""
        self._is_ready = variable("is_ready", 0)

    @T.inline
    def peek(self) -> None:
        """Test the next stage without waiting. The answer comes during other work, and usually spares the wait."""
        assert self._is_ready is not None
        self._is_ready[0] = ptx.mbarrier_test_wait(self._mbarriers[self._stage[0]], self._phase[0])

    @T.inline
    def drain(self) -> None:
        """Wait until every stage has been freed for the last time."""
        for _stage in T.serial(self._stages):
            _freed = self.acquire()


class Consumer(PipelineEnd):
    """Each stage belongs to one K slice, which therefore sees all its phases."""

    def __init__(self, pipeline: Pipeline, cta: Cta) -> None:
        super().__init__(pipeline.full, pipeline.stages, cta.k_slice, cta.tiling.k_slices, phase=0)
        self.pipeline, self._lane = pipeline, cta.lane

    def release(self, stage: Index, wanted: Any = True) -> None:
        """Without the fence, a load from the stage can still be queued when the next TMA copy overwrites it."""
        if self.pipeline.uses_async_proxy:
            ptx.fence_proxy_async()
        self.release_unfenced(stage, wanted)

    @T.inline
    def release_unfenced(self, stage: Index, wanted: Any = True) -> None:
        """For a stage whose loads are known to have landed.

        A warp arrives at home first. The other CTA may then multicast, consume and free the stage again without
        waiting for this one, and its arrival must not be counted in a phase that is still open here.
        """
        if wanted:
            ptx.mbarrier_arrive(self.pipeline.empty[stage])
        if self.pipeline.multicasts:
            ptx.bar_warp_sync()
        if self.pipeline.multicasts and self._lane == 0 and wanted:
            ptx.mbarrier_arrive_cluster(self.pipeline.empty[stage], 1 - self.pipeline.cta.rank)
