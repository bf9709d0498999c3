"""Fits the cost model's rates to the stored times, and rewrites `rates.json`. `make refit` runs it."""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from scipy.optimize import least_squares
from scipy.special import softmax

from garrison_dsl.bench import calibration
from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import TARGETS, Target
from garrison_dsl.passes.schedule import costs, resources
from garrison_dsl.passes.schedule.problem import Problem, problems_of
from garrison_dsl.passes.schedule.rates import RATES, RATES_FILE, Rates
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.machine import machine_for

TARGET, NAMES = TARGETS["sm90"], tuple(asdict(RATES))
# The model is there to pick, so a slow pick counts for more than a wrong estimate.
_PICK_WEIGHT = 8.0
_PICK_SOFTNESS = 0.015  # the fit treats estimates that are this close as a toss-up, which gives the pick a gradient
# The times hold only promising tilings, so they say little on some rates. Those stay near where they were.
_PRIOR_WEIGHT = 1.0


@dataclass(frozen=True)
class TimedCell:
    tilings: Sequence[tuple[Problem, Tiling, Instruction, Target]]
    microseconds: np.ndarray

    def estimates(self, rates: Rates) -> np.ndarray:
        return np.array([costs.estimate(*each, rates).microseconds for each in self.tilings])

    def errors(self, rates: Rates) -> np.ndarray:
        return np.log(self.estimates(rates) / self.microseconds)

    def residuals(self, rates: Rates) -> np.ndarray:
        """Each estimate's error, and then how much slower than the fastest tiling the pick is likely to be."""
        estimates, times = np.log(self.estimates(rates)), np.log(self.microseconds)
        likely_regret = softmax(-estimates / _PICK_SOFTNESS) @ (times - times.min())
        return np.append(estimates - times, _PICK_WEIGHT * likely_regret)

    def regret(self, rates: Rates) -> float:
        """The time of the model's pick over that of the fastest tiling."""
        return float(self.microseconds[self.estimates(rates).argmin()] / self.microseconds.min())


def timed_cells(samples: Sequence[calibration.Sample]) -> list[TimedCell]:
    cells = []
    for cell, group in itertools.groupby(samples, lambda sample: sample.cell):
        own, request = list(group), cell.request(TARGET)
        plan = plans.packed(request)
        plan = replace(plan, request=replace(plan.request, expected_sizes=request.expected_sizes))
        cores = resources.cores_of(plan)
        problems, timed = problems_of(plan, cores), [each.tiling for each in own]
        tilings = [
            (problems[each.swapped, each.as_stored], each, cores.instruction_of(each), request.target) for each in timed
        ]
        cells.append(TimedCell(tilings, np.array([each.microseconds for each in own])))
    return cells


def fit(cells: Sequence[TimedCell], start: Rates, names: Sequence[str] = NAMES) -> Rates:
    """The unknowns are the logarithms of factors on the named rates of `start`, so every rate stays positive."""

    def scaled(logarithms: np.ndarray) -> Rates:
        factors = zip(names, np.exp(logarithms).tolist())
        return replace(start, **{name: getattr(start, name) * factor for name, factor in factors})

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        rates = scaled(logarithms)
        return np.concatenate([*(cell.residuals(rates) for cell in cells), _PRIOR_WEIGHT * logarithms])

    return scaled(least_squares(residuals, np.zeros(len(names)), ftol=1e-4).x)


def summary(cells: Sequence[TimedCell], rates: Rates) -> str:
    errors, regrets = np.concatenate([cell.errors(rates) for cell in cells]), [cell.regret(rates) for cell in cells]
    return (
        f"median error {np.expm1(np.median(abs(errors))):.1%}; "
        f"its picks take {np.exp(np.log(regrets).mean()):.3f} of the fastest, and {max(regrets):.2f} at worst"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true", help="first time the tilings again, on an H100")
    parser.add_argument("rates", nargs="*", metavar="RATE", help="fit only these, and keep the others")
    options = parser.parse_args()
    if unknown := set(options.rates) - set(NAMES):
        parser.error(f"{min(unknown)} is not a rate of {RATES_FILE}")
    if options.measure:
        if not torch.cuda.is_available() or (machine := machine_for(torch.device("cuda", 0))).target != TARGET:
            parser.error("--measure needs an H100 SXM, since the fit assumes its SMs and its bandwidth")
        calibration.write(list(calibration.measure(list(calibration.cells()), machine)), calibration.TIMES_FILE)
    cells = timed_cells(calibration.read(calibration.TIMES_FILE))
    rounded = {name: float(f"{rate:.3g}") for name, rate in asdict(fit(cells, RATES, options.rates or NAMES)).items()}
    print(f"{len(cells)} cells\nbefore: {summary(cells, RATES)}\nafter:  {summary(cells, Rates(**rounded))}")
    RATES_FILE.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
