"""Programmatic dependent launch: a kernel starts while the one before it ends, and waits before it touches memory.

Until then a GEMM only asks L2 for its first weights. L2 is coherent, so that is safe even while they are being written.
"""

from __future__ import annotations

from garrison_dsl.plan import work
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates.compat import T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.loaders import Loader
from garrison_dsl.templates.cuda.pipeline import Pipeline
from garrison_dsl.templates.cuda.rows import DenseRows
from garrison_dsl.templates.cuda.scheduler import TileScheduler
from garrison_dsl.templates.intrinsics import griddepcontrol_launch_dependents, griddepcontrol_wait


@T.macro
def wait_for_earlier_launch(cta: Cta, pipeline: Pipeline) -> None:
    if cta.scope.is_dependent:
        if work.can_prefetch(cta.stage) and cta.warp == cta.tiling.consumers // WARP:
            _prefetch_weights(cta, pipeline)
        griddepcontrol_wait()


def start_next_launch(cta: Cta) -> None:
    """After the last copy has been issued, so that the next launch's prefetches keep DRAM busy from here on."""
    if cta.scope.is_dependent:
        griddepcontrol_launch_dependents()


@T.macro
def _prefetch_weights(cta: Cta, pipeline: Pipeline) -> None:
    scheduler = TileScheduler(cta, DenseRows(cta))
    loader, units = Loader(cta, scheduler.row_map, pipeline), scheduler.units()
    left = T.alloc_var("int32", init=cta.scope.size(work.PREFETCHED))
    while T.And(units.remain(), left > 0):
        unit = units.next()
        if ptx.elect_sync() != 0:
            for i in T.serial(T.min(unit.k_tiles, left)):
                loader.prefetch_to_l2(unit, unit.k_tile(i))
        left -= unit.k_tiles
        units.finish()
