"""The times that the cost model is fitted to: the most promising tilings of many cells, as an H100 ran them."""

from __future__ import annotations

import ast
import csv
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from garrison_dsl.backends.parallel import build_all
from garrison_dsl.bench.block_workloads import BLOCK_WORKLOADS
from garrison_dsl.bench.blocks import requests_for, routing
from garrison_dsl.bench.measure import ROUTINGS
from garrison_dsl.bench.workloads import ROWS, WORKLOADS
from garrison_dsl.errors import error
from garrison_dsl.hardware.gpus import on_a_later_chip
from garrison_dsl.hardware.targets import TARGETS, Target
from garrison_dsl.language import loads_module
from garrison_dsl.passes.pipeline import with_matrices_fixed
from garrison_dsl.plan.results import Request
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.runtime import plans, timing
from garrison_dsl.runtime.launch import Values
from garrison_dsl.runtime.machine import Machine
from garrison_dsl.runtime.trial import Trial

TIMES_FILE = Path(__file__).with_name("h100_times.csv")
# N and K of other models' layers, so that the fit sees more than the benchmark's shapes.
_MORE_SHAPES = {"int4": ((5120, 6912), (1024, 4096)), "mxfp4": ((2880, 4096),), "fp8-block": ((2112, 7168),)}
# These are timed with nothing prepared as well, on the first shape and the last.
_AS_STORED = ("mxfp4", "fp8")
# The main loops of these are those of other workloads.
_LEFT_OUT = ("gptq", "low-rank", "bf16-nn", "bf16-tt", "fp8-dynamic", "fp8-int4-dynamic")
_FOR_SM80 = ("int4", "mxfp4")
_EXPERT_GEMMS = {
    f"moe {model.weights} {name}": (model, part)
    for model in BLOCK_WORKLOADS["moe"].models
    for part, name in enumerate(("up", "down"))
}
_KERNELS, _SPLITS = 4, 2  # for each cell, and for each of its kernels
_NEAR = 1.35


@dataclass(frozen=True)
class Cell:
    workload: str  # or a key of _EXPERT_GEMMS
    sizes: str  # such as "M=16 N=4096 K=4096"
    prepared: bool = True
    target: str = "sm90"  # whose code it is

    def request(self, chip: Target) -> Request:
        target = chip if self.target == chip.name else on_a_later_chip(TARGETS[self.target], chip)
        sizes = self._given_sizes()
        if self.workload in _EXPERT_GEMMS:
            model, part = _EXPERT_GEMMS[self.workload]
            return requests_for(model, sizes["M"], target)[part]
        expected = {name: sizes.pop(name) for name in ("M", "J") if name in sizes}
        (kernel,) = loads_module(WORKLOADS[self.workload].text).kernels.values()
        return with_matrices_fixed(Request(kernel, target, sizes, expected, frozenset({"w"} if self.prepared else ())))

    def draws(self, device: torch.device) -> list[Values]:
        """Routings that leave out no token, as random ids would."""
        model, _ = _EXPERT_GEMMS.get(self.workload, (None, 0))
        sizes = {**self._given_sizes(), **(model.sizes if model else {})}
        if "E" not in sizes:
            return [{}]
        routings = (routing(sizes["M"], sizes["J"], sizes["E"], False, seed) for seed in range(ROUTINGS))
        return [{"ids": each.to(device)} for each in routings]

    def _given_sizes(self) -> dict[str, int]:
        return {name: int(size) for name, size in (each.split("=") for each in self.sizes.split())}


@dataclass(frozen=True)
class Sample:
    cell: Cell
    tiling: Tiling
    microseconds: float


def cells() -> Iterator[Cell]:
    for name, workload in WORKLOADS.items():
        more = [{"M": m, "N": n, "K": k} for n, k in _MORE_SHAPES.get(name, ()) for m in ROWS]
        chosen = [(sizes, workload.prepares) for sizes in [*workload.cells, *more] if name not in _LEFT_OUT]
        chosen += [(sizes, False) for sizes in workload.cells if name in _AS_STORED and sizes["N"] == 4096]
        for sizes, prepared in chosen:
            yield Cell(name, _text(sizes), prepared)
    for name in _FOR_SM80:
        yield from (Cell(name, _text(sizes), target="sm80") for sizes in WORKLOADS[name].cells)
    for name, (model, _) in _EXPERT_GEMMS.items():
        yield from (Cell(name, f"M={rows}") for rows in model.rows)


def _text(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{size}={value}" for size, value in sizes.items())


def candidates(request: Request) -> list[Tiling]:
    """The model's best kernels with their best splits, and the best of each other kind that comes near those."""
    by_kernel: dict[Tiling, list[Tiling]] = {}
    ranking = plans.emitted(request).ranking
    for tiling, estimate in ranking:
        if estimate.microseconds < _NEAR * ranking[0][1].microseconds:
            by_kernel.setdefault(tiling.compiled, []).append(tiling)
    best = [tiling for splits in itertools.islice(by_kernel.values(), _KERNELS) for tiling in splits[:_SPLITS]]
    by_kind = {_kind(kernel): splits[0] for kernel, splits in reversed(by_kernel.items())}
    return list(dict.fromkeys([*best, *by_kind.values()]))


def _kind(tiling: Tiling) -> tuple[int, ...]:
    """Unswapped tilings are few, so each shape of theirs is a kind."""
    if tiling.swapped:
        return tiling.as_stored, tiling.ctas_per_sm, tiling.producers > 0
    return tiling.as_stored, tiling.block_m, tiling.block_n, tiling.k_slices, tiling.cluster


def compile_all(chosen: Iterable[Cell], target: Target) -> None:
    requests = [cell.request(target) for cell in chosen]
    lowered = [plans.emitted(request, tiling) for request in requests for tiling in candidates(request)]
    for own in {request.target for request in requests}:
        build_all((program for plan in lowered if plan.request.target == own for program in plan.all_programs), own)


def measure(chosen: list[Cell], machine: Machine) -> Iterator[Sample]:
    compile_all(chosen, machine.target)
    for cell in tqdm(chosen, "timing", leave=False, unit="cell", disable=None):
        request = cell.request(machine.target)
        trial, draws = Trial(Machine(machine.device, request.target), request), cell.draws(machine.device)
        tilings = candidates(trial.request)
        contenders = [trial.calls(tiling, draws) for tiling in tilings]
        _check_agreement(cell, {tiling: calls[0]() for tiling, calls in zip(tilings, contenders)})
        for tiling, microseconds in zip(tilings, timing.microseconds(contenders, machine.device)):
            yield Sample(cell, tiling, microseconds)


def _check_agreement(cell: Cell, outputs: Mapping[Tiling, Any]) -> None:
    """Tilings differ only in the order of their sums, so a time counts only if the output is nearly the first's."""
    first = next(iter(outputs.values()))
    for tiling, output in outputs.items():
        if not torch.allclose(output, first, rtol=2**-6, atol=2**-8 * float(first.abs().max())):
            raise error(f"{tiling} gives other values for {cell.workload} at {cell.sizes}", "report this")


def write(samples: Iterable[Sample], path: Path) -> None:
    rows = (
        {**asdict(each.cell), **asdict(each.tiling), "microseconds": f"{each.microseconds:.4g}"} for each in samples
    )
    columns = [field.name for field in (*fields(Cell), *fields(Tiling))]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*columns, "microseconds"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def read(path: Path) -> list[Sample]:
    with path.open(newline="") as file:
        return [_sample(**row) for row in csv.DictReader(file)]


def _sample(
    workload: str, sizes: str, prepared: str, target: str, microseconds: str, family: Any, **settings: str
) -> Sample:
    tiling = Tiling(**{name: ast.literal_eval(value) for name, value in settings.items()}, family=family)
    return Sample(Cell(workload, sizes, prepared == "True", target), tiling, float(microseconds))
