"""Branch and bound over a kernel's tilings. Each one's values are checked before it is timed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tqdm import tqdm  # pyrefly: ignore[untyped-import]

from garrison_dsl.backends.parallel import build_all, worker_count
from garrison_dsl.errors import error
from garrison_dsl.passes.schedule.bounds import lower_bound
from garrison_dsl.plan.tiling import Estimate, Tiling
from garrison_dsl.runtime import timing
from garrison_dsl.runtime.machine import Machine
from garrison_dsl.runtime.trial import Trial

BUDGET = 48  # kernels to compile


@dataclass(frozen=True)
class Measured:
    tiling: Tiling
    microseconds: float
    bound: Estimate


@dataclass
class Report:
    measured: list[Measured] = field(default_factory=list)  # the model's pick comes first
    wrong: list[Tiling] = field(default_factory=list)
    pruned: int = 0
    over_budget: int = 0

    @property
    def winner(self) -> Measured:
        return min(self.measured, key=lambda each: each.microseconds)

    @property
    def beaten_bounds(self) -> int:
        return sum(each.microseconds < each.bound.microseconds for each in self.measured)

    def rules_out(self, bound: Estimate) -> bool:
        return bool(self.measured) and bound.microseconds >= self.winner.microseconds


def search(machine: Machine, trial: Trial, budget: int = BUDGET, only: Sequence[Tiling] = ()) -> Report:
    """A branch is one compiled kernel with all its launches. Branches are tried in the cost model's order."""
    plan, report = trial.plan(), Report()
    branches: dict[Tiling, list[Tiling]] = {}
    for tiling in only or [each for each, _ in plan.ranking]:
        branches.setdefault(tiling.compiled, []).append(tiling)
    with tqdm(desc="tuning", total=min(budget, len(branches)), leave=False, unit="kernel", disable=None) as progress:
        while branches and budget:
            wave = list(branches)[: min(worker_count(), budget)]
            budget -= len(wave)
            if not machine.emulates:
                build_all((program for each in wave for program in trial.plan(each).programs), machine.target)
            for branch in wave:
                for tiling in branches.pop(branch):
                    _try(machine, trial, tiling, lower_bound(plan, tiling), report)
                progress.update()
            for branch in [each for each in branches if report.rules_out(lower_bound(plan, each))]:
                report.pruned += len(branches.pop(branch))
    report.over_budget = sum(map(len, branches.values()))
    if not report.measured:
        message = f"no tiling of '{plan.request.kernel.name}' gives right values, such as {report.wrong[0]}"
        raise error(message, "report this, with the spec and the GPU's name")
    return report


def _try(machine: Machine, trial: Trial, tiling: Tiling, bound: Estimate, report: Report) -> None:
    if report.rules_out(bound):
        report.pruned += 1
    elif not trial.check(tiling).ok:
        report.wrong.append(tiling)
    else:
        (microseconds,) = timing.microseconds([trial.calls(tiling)], machine.device, rounds=2)
        report.measured.append(Measured(tiling, microseconds, bound))
