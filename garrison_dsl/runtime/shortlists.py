"""A few tilings that serve every number of rows, so that all of a layer's kernels can be compiled ahead of its calls.

The list depends only on the kernel, its fixed sizes and the target, so a call has the same tiling in every process.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from garrison_dsl.passes import schedule
from garrison_dsl.passes.schedule.problem import problem_of
from garrison_dsl.plan.results import Scheduled
from garrison_dsl.toolchain.cache import cached

# The best tiling at each of the usual sizes is listed. The best at one in between is listed only if it gains enough.
USUAL_ROWS, ROWS_BETWEEN, LEAST_GAIN = (1, 16, 64, 256, 4096), (32, 128, 512, 384, 1024), 1.05


def shortlisted(plan: Scheduled) -> Scheduled:
    """The plan with fewer candidates. Ranking them all at each size is slow, so the list is kept in the disk cache."""
    if plan.tensor_cores is None:
        return plan
    cores, probes = plan.tensor_cores, _probes(plan)

    def write(path: Path) -> None:
        listed = set()
        for sizes, gain in probes:
            ranking = schedule.for_sizes(plan, sizes).ranking
            (best, least), times = ranking[0], (time for tiling, time in ranking if tiling.compiled in listed)
            if all(time.microseconds > gain * least.microseconds for time in times):
                listed.add(best.compiled)
        path.write_text(json.dumps(sorted(map(plan.candidates.index, listed))))

    problems = [problem_of(_expecting(plan, sizes), cores) for sizes, _ in probes]
    inputs = problems, plan.candidates, cores.instructions, plan.request.target, plan.request.pins
    numbers = json.loads(cached([repr(inputs), _cost_model_digest()], ".shortlist", write).read_text())
    return replace(plan, candidates=tuple(plan.candidates[number] for number in numbers))


def _probes(plan: Scheduled) -> list[tuple[dict[str, int], float]]:
    """Sizes, each with the gain that it takes to list its best tiling. Experts are also tried with that many each."""
    assert plan.tensor_cores
    names, matrices = list(plan.request.expected_sizes), plan.tensor_cores.matrices.count
    counts = dict.fromkeys(USUAL_ROWS, 0.0) | dict.fromkeys(ROWS_BETWEEN, LEAST_GAIN)
    counts |= {rows * matrices: LEAST_GAIN for rows in counts if rows * matrices not in counts}
    return [(dict.fromkeys(names, 1) | dict.fromkeys(names[:1], rows), gain) for rows, gain in counts.items()]


def _expecting(plan: Scheduled, sizes: dict[str, int]) -> Scheduled:
    return replace(plan, request=replace(plan.request, expected_sizes=sizes))


@cache
def _cost_model_digest() -> str:
    paths = [
        *Path(schedule.__file__).parent.glob("*.*"),
        *Path(__file__).parent.parent.glob("plan/*.py"),
        Path(__file__),
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
