"""Runs the benchmark: compile everything, then check and time each cell."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from garrison_dsl.bench.peers import Peer, peers_for
from garrison_dsl.bench.workloads import Workload
from garrison_dsl.errors import error
from garrison_dsl.ir.plan import Request
from garrison_dsl.passes.bounds import lower_bound
from garrison_dsl.reference import compare
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.kernel import Kernel
from garrison_dsl.runtime.machine import machine_for
from garrison_dsl.runtime.timing import copies_needed, microseconds
from garrison_dsl.tensors import QuantizedTensor, bind_arguments, random_inputs
from garrison_dsl.toolchain.parallel import build_all


@dataclass(frozen=True)
class Job:
    """One kernel at several sizes. A standard workload has peers."""

    name: str
    cells: Sequence[Request]
    workload: Workload | None = None


@dataclass(frozen=True)
class Result:
    job: str
    sizes: Mapping[str, int]
    microseconds: Mapping[str, float]  # Garrison's comes first
    relative_errors: Mapping[str, float]
    versions: Mapping[str, str]
    weight_bytes: int
    prepared_bytes: int
    path: str
    tiling: str
    bound_microseconds: float | None


def measure(jobs: Sequence[Job], device: torch.device) -> list[Result]:
    target = machine_for(device, jobs[0].cells[0].target).target
    lowered = [plans.emitted(replace(cell, target=target)) for job in jobs for cell in job.cells]
    build_all((program for plan in lowered for program in (*plan.preparation, *plan.programs)), target)
    groups = ((job, list(cells)) for job in jobs for _, cells in itertools.groupby(job.cells, lambda cell: cell.sizes))
    results = (result for job, cells in groups for result in _cells(job, cells, device))
    return list(tqdm(results, "timing", len(lowered), leave=False, unit="cell", disable=None))


def _cells(job: Job, cells: Sequence[Request], device: torch.device) -> Iterator[Result]:
    """These cells have the same weights."""
    ir, names = cells[0].kernel, cells[0].prepared
    weights = random_inputs(ir, _sizes(cells[0]), 0, device, only=names)
    stored = sum(getattr(value, "nbytes", 0) for value in weights.values())
    copies = range(copies_needed(stored, device))
    layers = [
        Kernel(ir, cells[0].target).prepare(**{name: _copy(value) for name, value in weights.items()}) for _ in copies
    ]
    w, held = weights.get("w"), sum(tensor.nbytes for tensor in layers[0].tensors.values())
    peers = peers_for(job.workload, w.dequantize(), stored) if job.workload and isinstance(w, QuantizedTensor) else []
    for sizes in map(_sizes, cells):
        inputs = random_inputs(ir, sizes, 1, device, only={argument.name for argument in ir.arguments} - names)
        output, plan = layers[0](**inputs), layers[0]._plan(layers[0]._bind((), inputs))
        comparison = compare(ir, bind_arguments(ir, (), {**inputs, **weights}), output, plan.precision)
        if not comparison.ok:
            raise error(f"{job.name} at {sizes} gives wrong values: {comparison}", "report this, with the GPU's name")
        errors = {"Garrison": comparison.relative_error}
        errors.update({peer.name: _error(peer, inputs["x"], output) for peer in peers})
        contenders = [[partial(layer, *inputs.values()) for layer in layers]]
        contenders += [[partial(layer, *inputs.values()) for layer in peer.layers] for peer in peers]
        times, versions = dict(zip(errors, microseconds(contenders, device))), {p.name: p.version for p in peers}
        bound = lower_bound(plan).microseconds if plan.tuned else None
        yield Result(job.name, sizes, times, errors, versions, stored, held, plan.path, str(plan.tiling), bound)


def _sizes(cell: Request) -> dict[str, int]:
    return {**cell.expected_sizes, **dict(sorted(cell.sizes.items(), reverse=True))}


def _error(peer: Peer, x: Any, checked: torch.Tensor) -> float:
    distance = float((peer.layers[0](x).float() - checked.float()).norm() / checked.float().norm())
    if not distance <= peer.tolerance:
        raise error(
            f"{peer.name}'s output is off by {distance:.2g}, so its time would mean nothing", "update or uninstall it"
        )
    return distance


def _copy(value: Any) -> Any:
    if isinstance(value, QuantizedTensor):
        return replace(value, fields={name: field.clone() for name, field in value.fields.items()})
    return value.clone() if isinstance(value, torch.Tensor) else value
