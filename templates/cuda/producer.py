"""Filling the pipeline: the work of the producer warps, or of the consumers themselves in a tiling that has none."""

from __future__ import annotations

from garrison_dsl.templates.compat import T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.loaders import Loader
from garrison_dsl.templates.cuda.pipeline import PipelineEnd
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.declarations import Index


class Producer:
    def __init__(self, cta: Cta, stages: PipelineEnd, loaders: list[Loader]) -> None:
        self.cta, self.stages, self.loaders = cta, stages, loaders

    def begin(self, unit: WorkUnit) -> None:
        for loader in self.loaders:
            loader.begin(unit)

    @T.inline
    def load(self, unit: WorkUnit, number: Index) -> None:
        """The K tile that is taken after `number` others, as soon as a stage is empty."""
        k_tile = unit.k_tile(number)
        for loader in self.loaders:
            loader.prefetch(unit, number, k_tile)
        stage = self.stages.acquire()
        for loader in self.loaders:
            loader.load(unit, stage, k_tile)
        ptx.bar_warp_sync()

    def finish(self) -> None:
        for loader in self.loaders:
            loader.finish()
        if self.cta.tiling.cluster > 1:
            self.stages.drain()  # or the other CTA might arrive at the mbarriers of one that has ended
