"""What `schedule` asks of the planner of each path."""

from __future__ import annotations

from garrison_dsl.plan.results import Packed, Rejection, Scheduled, extend
from garrison_dsl.plan.tiling import Tiling


class Planner:
    """The base class itself plans a kernel that has no sum, and so nothing to tile."""

    summary = "no sum is a GEMM"

    def candidates(self, plan: Packed) -> Scheduled:
        """The tilings that fit, whatever the dynamic sizes. The runtime keeps them, and calls `choose` at each size."""
        return with_tiling(plan, Tiling(block_m=1, block_n=1, block_k=1, consumers=1))

    def choose(self, plan: Scheduled) -> Scheduled:
        return plan

    def template(self, tiling: Tiling) -> str:
        """The module of `templates` that writes the GEMM."""
        raise NotImplementedError

    def instruction(self, plan: Scheduled) -> str:
        return "float32 multiply-add"


def with_tiling(plan: Packed, tiling: Tiling, dropped: tuple[Rejection, ...] = ()) -> Scheduled:
    return extend(plan, Scheduled, tiling=tiling, candidates=(), ranking=(), dropped=dropped)
