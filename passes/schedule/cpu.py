"""The CPU kernel has one tiling."""

from __future__ import annotations

from garrison_dsl.passes.schedule.planner import Planner, with_tiling
from garrison_dsl.plan.results import Packed, Scheduled
from garrison_dsl.plan.tiling import Tiling


class CpuPlanner(Planner):
    summary = "operands are read as stored and multiplied in float32, on all of torch's threads"

    def candidates(self, plan: Packed) -> Scheduled:
        return with_tiling(plan, Tiling(block_m=96, block_n=64, block_k=512, consumers=1))

    def template(self, tiling: Tiling) -> str:
        return "cpu.gemm"
