"""The tiling of CUDA's SIMT fallback: one default, unless the pins ask for another that it can run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import KIB
from garrison_dsl.passes.schedule.planner import Planner, with_tiling
from garrison_dsl.plan.float32 import SIMT_THREAD_COLUMNS, simt_pitch
from garrison_dsl.plan.results import Packed, Rejection, Scheduled
from garrison_dsl.plan.tiling import Tiling

DEFAULT_TILING = Tiling(block_m=32, block_n=32, block_k=64, consumers=128)


class SimtPlanner(Planner):
    summary = "operands are read as stored and multiplied in float32, without tensor cores"

    def candidates(self, plan: Packed) -> Scheduled:
        """Pins that are meant for the tensor-core kernel do not stop a call whose weights are not prepared yet."""
        pins = plan.request.pins
        values: dict[str, Any] = {"consumers" if name == "threads" else name: pin.value for name, pin in pins.items()}
        tiling = replace(DEFAULT_TILING, **values)
        broken = _broken_rule(plan, tiling)
        if broken is None:
            return with_tiling(plan, tiling)
        if not plan.request.prepared:
            unmet = Rejection(f"the pinned {tiling}", f"the SIMT kernel needs {broken}")
            return with_tiling(plan, DEFAULT_TILING, (unmet,))
        message = f"the pins cannot be met: '{plan.request.kernel.name}' takes the SIMT kernel, which needs {broken}"
        fix = "change or remove the pins; `garrison explain` says why that kernel is used"
        raise error(message, fix, next(iter(pins.values())).span)

    def template(self, tiling: Tiling) -> str:
        return "cuda.simt"


def _broken_rule(plan: Packed, tiling: Tiling) -> str | None:
    threads, block_m, block_n, block_k = tiling.threads, tiling.block_m, tiling.block_n, tiling.block_k
    shared_bytes = (block_m + block_n) * simt_pitch(tiling) * 4
    rules = {
        "one stage and no split": (tiling.stages, tiling.split_k) == (1, 1),
        "32 to 1024 threads, in whole warps": threads % 32 == 0 and threads <= 1024,
        "tiles that its threads divide evenly": not (
            block_m * SIMT_THREAD_COLUMNS % threads
            or block_n % SIMT_THREAD_COLUMNS
            or block_m * block_k % threads
            or block_n * block_k % threads
        ),
        "a block_k of 16 to 256": 16 <= block_k <= 256,
        "at most 64 accumulators a thread": block_m * block_n * len(plan.gemms) <= 64 * threads,
        "tiles that fit shared memory": shared_bytes <= plan.request.target.shared_bytes - KIB,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)
