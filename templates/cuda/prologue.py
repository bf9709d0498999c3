"""The statements before a GEMM, run for one row by the first consumer warps of every CTA.

Their results go through global memory, so that the loaders and the epilogue read them as usual. Each CTA has its own
copy there: on an H100, stores of all CTAs to the same lines took longer than a launch does.
"""

from __future__ import annotations

from garrison_dsl.plan import work
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates import intrinsics as ops
from garrison_dsl.templates.compat import Buffer, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.declarations import let
from garrison_dsl.templates.row_teams import Team
from garrison_dsl.templates.scope import Placed, Scope

_SCRATCH_BYTES = 32  # for a float of each of a team's warps


@T.macro
def run_prologue(cta: Cta) -> None:
    stage = cta.stage.prologue
    if stage is not None:
        _take_own_copies(cta)
        if cta.scope.size(work.RUNS_PROLOGUE) != 0:
            threads = max(stage.team, WARP)
            if cta.warp < threads // WARP:
                member = let("member", cta.tid % stage.team)
                Team(_TeamScope(cta, threads), stage, 0, member, cta.tid < stage.team).run()
            ops.sync_block()


def _take_own_copies(cta: Cta) -> None:
    scope = cta.scope
    for key in list(scope.parameters):
        copies, size = work.copies_of(key)
        if copies in scope.parameters:
            places = scope.tensor(key), scope.tensor(copies)
            scope.moved[key] = ops.function("own_copy", "handle", *places, scope.size(size), cta.block)


class _TeamScope(Scope):
    """The GEMM's scope, for some of its threads. Their shared buffers lie in the pipeline, which is not yet in use."""

    def __init__(self, cta: Cta, threads: int) -> None:
        vars(self).update(vars(cta.scope))
        self.fuses_products = False  # a statement rounds as it would in a launch of its own
        self._threads, self._free = threads, cta.stage.smem.offsets["a_smem"]

    def shared(self, name: str, shape: tuple[int, ...], dtype: str) -> Buffer:
        buffer = super().shared(name, shape, dtype)
        self.placed[buffer] = Placed(self._free, 32)
        self._free += _SCRATCH_BYTES
        return buffer

    def sync(self) -> None:
        ptx.bar_sync(ptx.ALL_CONSUMERS, self._threads)
