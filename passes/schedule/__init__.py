"""List the tilings, drop the unfit ones with a reason each, and rank the rest by their estimated time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from garrison_dsl.passes.schedule import panels
from garrison_dsl.passes.schedule.cpu import CpuPlanner
from garrison_dsl.passes.schedule.metal import MetalPlanner
from garrison_dsl.passes.schedule.pins import meets, yielding_pins
from garrison_dsl.passes.schedule.planner import Planner
from garrison_dsl.passes.schedule.simt import SimtPlanner
from garrison_dsl.passes.schedule.tensor_cores import TensorCorePlanner
from garrison_dsl.plan.results import Packed, Scheduled

PLANNERS: dict[str, Planner] = {
    "tensor-core": TensorCorePlanner(),
    "simt": SimtPlanner(),
    "metal": MetalPlanner(),
    "cpu": CpuPlanner(),
    "cpu-panels": panels.CPU,
    "metal-panels": panels.METAL,
    "elementwise": Planner(),
}


def run(plan: Packed) -> Scheduled:
    return for_sizes(PLANNERS[plan.path].candidates(plan), plan.request.expected_sizes)


def for_sizes(plan: Scheduled, sizes: Mapping[str, int]) -> Scheduled:
    """The best of the same candidates for other dynamic sizes."""
    return PLANNERS[plan.path].choose(replace(plan, request=replace(plan.request, expected_sizes=sizes)))


def verify(plan: Scheduled) -> None:
    if plan.tensor_cores:
        pins = plan.request.pins
        assert all(meets(plan.tiling, name, pins[name].value) for name in pins.keys() - yielding_pins(plan))
        assert plan.tiling.stages >= 2 and plan.tiling.ctas >= 1


def describe(plan: Scheduled) -> list[str]:
    lines = [f"tiling: {plan.tiling}"] if plan.gemms else ["no sum to tile"]
    lines += [f"  {time.microseconds:8.1f} us, limited by {time.limit}: {tiling}" for tiling, time in plan.ranking[:5]]
    examples = {rejection.why.split(":")[0]: rejection for rejection in reversed(plan.dropped)}
    if plan.dropped:
        lines.append(f"dropped {len(plan.dropped)}, such as:")
    return lines + [f"  {rejection.what}: {rejection.why}" for rejection in examples.values()]
