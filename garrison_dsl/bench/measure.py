"""Runs the benchmark: compile everything, then check and time each cell."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from garrison_dsl.backends.parallel import build_all
from garrison_dsl.bench.peers import Layer, Peer, as_bfloat16, peers_for
from garrison_dsl.bench.workloads import Workload
from garrison_dsl.errors import error
from garrison_dsl.language.sizes import sizes_in
from garrison_dsl.passes.schedule.bounds import lower_bound
from garrison_dsl.plan.results import Emitted, Request
from garrison_dsl.reference import Comparison, compare
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.kernel import Kernel, PreparedKernel
from garrison_dsl.runtime.machine import machine_for
from garrison_dsl.runtime.preparation import held_bytes
from garrison_dsl.runtime.timing import Calls, copies_needed, host_microseconds, microseconds
from garrison_dsl.tensors import QuantizedTensor, bind_arguments, random_inputs

OURS, PREPARED = "Garrison", "prepared"  # where nothing is prepared, the second shows what that costs
ROUTINGS = 8  # one routing of a few tokens would find its experts in L2


@dataclass(frozen=True)
class Job:
    """One kernel at several sizes. A standard workload has peers."""

    name: str
    cells: Sequence[Request]
    weights: frozenset[str]  # the arguments that stay the same from call to call
    workload: Workload | None = None


@dataclass(frozen=True)
class Entry:
    """One contender in one cell."""

    microseconds: float
    relative_error: float
    version: str = ""
    is_quantized: bool = True
    host_microseconds: float | None = None  # on CUDA, in the cells of one row


@dataclass(frozen=True)
class Result:
    job: str
    sizes: Mapping[str, int]
    entries: Mapping[str, Entry]  # Garrison's comes first
    left_out: Mapping[str, str]  # why a peer has no entry
    weight_bytes: int
    prepared_bytes: int
    path: str
    tiling: str
    bound_microseconds: float | None


def measure(jobs: Sequence[Job], device: torch.device) -> list[Result]:
    target = machine_for(device, jobs[0].cells[0].target).target
    lowered = [plans.emitted(replace(cell, target=target)) for job in jobs for cell in _requests(job)]
    build_all((program for plan in lowered for program in plan.all_programs), target)
    groups = ((job, list(cells)) for job in jobs for _, cells in itertools.groupby(job.cells, lambda cell: cell.sizes))
    results = (result for job, cells in groups for result in _cells(job, cells, device))
    return list(tqdm(results, "timing", sum(len(job.cells) for job in jobs), leave=False, unit="cell", disable=None))


def _requests(job: Job) -> Iterator[Request]:
    """Those that will be timed."""
    for cell in job.cells:
        yield cell
        if _compares_with_prepared(job):
            shapes = (size for each in cell.kernel.arguments if each.name in job.weights for size in each.shape)
            fixed = {name: cell.all_sizes[name] for name in (*cell.sizes, *sizes_in(*shapes))}
            expected = {name: size for name, size in cell.expected_sizes.items() if name not in fixed}
            yield replace(cell, sizes=fixed, expected_sizes=expected, prepared=job.weights)


def _compares_with_prepared(job: Job) -> bool:
    return not job.cells[0].prepared and (job.workload is None or job.workload.prepares)


def _cells(job: Job, cells: Sequence[Request], device: torch.device) -> Iterator[Result]:
    """Check and time some cells that have the same weights."""
    ir, names = cells[0].kernel, job.weights
    weights = random_inputs(ir, _sizes(cells[0]), 0, device, only=names)
    stored = sum(getattr(value, "nbytes", 0) for value in weights.values())
    kernel = Kernel(ir, cells[0].target)
    copies = range(copies_needed(stored, device))
    layers = [_layer(kernel, cells[0], {name: _copy(value) for name, value in weights.items()}) for _ in copies]
    held = held_bytes(*layers[0].kernel.tensors.values())
    exact_weights = random_inputs(ir, _sizes(cells[0]), 0, device, only=names, exact=True)
    exact_layer = _layer(kernel, cells[0], exact_weights)
    rivals = Rivals()
    if job.workload and isinstance(w := weights["w"], QuantizedTensor | torch.Tensor):
        is_held = bool(machine_for(device, cells[0].target).target.assembled_for)
        rivals.build(replace(job.workload, is_held_to_sm80=is_held), w)
    further = {name: value for name, value in weights.items() if name != "w"}  # peers are built from `w` alone
    prepared = [kernel.prepare(**layer.unprepared) for layer in layers if _compares_with_prepared(job)]
    for sizes in map(_sizes, cells):
        draws = _draws(job, cells[0], sizes, device)
        output = layers[0].call(draws[0])()
        plan = layers[0].plan(draws[0])
        comparison = _compared(layers[0], weights, draws[0], output)
        exact = random_inputs(ir, sizes, 1, device, only=draws[0], exact=True)
        verdict = comparison.joined(_compared(exact_layer, exact_weights, exact, exact_layer.call(exact)()))
        if not verdict.ok:
            raise error(f"{job.name} at {sizes} fails its check: {verdict}", "report this, with the GPU's name")
        ours = [layer.call(inputs) for inputs in draws for layer in layers]
        contenders, left_out = rivals.checked([{**further, **inputs} for inputs in draws], output)
        contenders = {OURS: (Entry(0, comparison.relative_error), ours), **contenders}
        if prepared:
            calls = [_Layer(each, {}).call(inputs) for inputs in draws for each in prepared]
            contenders[PREPARED] = Entry(0, comparison.relative_error, "Garrison", is_quantized=False), calls
        times = microseconds([calls for _, calls in contenders.values()], device)
        on_host = device.type == "cuda" and sizes.get("M") == 1
        entries = {
            name: replace(entry, microseconds=time, host_microseconds=host_microseconds(calls) if on_host else None)
            for (name, (entry, calls)), time in zip(contenders.items(), times)
        }
        on_own_hardware = plan.tensor_cores and not plan.request.target.assembled_for
        bound = lower_bound(plan).microseconds if on_own_hardware else None
        yield Result(job.name, sizes, entries, left_out, stored, held, plan.path, str(plan.tiling), bound)


@dataclass(frozen=True)
class _Layer:
    kernel: PreparedKernel
    unprepared: Mapping[str, Any]  # weights that each call is given

    def call(self, inputs: Mapping[str, Any]) -> Callable[[], Any]:
        given = {**inputs, **self.unprepared}
        return partial(self.kernel, *(given[name] for name in self.kernel._open))

    def plan(self, inputs: Mapping[str, Any]) -> Emitted:
        return self.kernel._plan(self.kernel._bind((), {**inputs, **self.unprepared}))


def _layer(kernel: Kernel, cell: Request, weights: Mapping[str, Any]) -> _Layer:
    return _Layer(kernel.prepare(**weights), {}) if cell.prepared else _Layer(kernel.prepare(), weights)


def _compared(layer: _Layer, weights: Mapping[str, Any], inputs: Mapping[str, Any], output: Any) -> Comparison:
    ir = layer.kernel._ir
    return compare(ir, bind_arguments(ir, (), {**inputs, **weights}), output, layer.plan(inputs).precision)


def _sizes(cell: Request) -> dict[str, int]:
    return {**cell.expected_sizes, **dict(sorted(cell.sizes.items(), reverse=True))}


def _draws(job: Job, cell: Request, sizes: Mapping[str, int], device: torch.device) -> list[dict[str, Any]]:
    rest = {argument.name for argument in cell.kernel.arguments} - job.weights
    inputs = random_inputs(cell.kernel, sizes, 1, device, only=rest)
    if not job.workload or job.workload.form != "experts":
        return [inputs]
    scores = torch.rand(ROUTINGS, sizes["M"], sizes["E"], generator=torch.Generator().manual_seed(0))
    return [{**inputs, "ids": each.topk(sizes["J"]).indices.int().to(device)} for each in scores]


def _copy(value: Any) -> Any:
    if isinstance(value, QuantizedTensor):
        return replace(value, fields={name: field.clone() for name, field in value.fields.items()})
    return value.clone() if isinstance(value, torch.Tensor) else value


@dataclass
class Rivals:
    """The peers' layers for one weight. A peer that is missing, fails or is wrong is left out, with the reason."""

    layers: dict[Peer, list[Layer]] = field(default_factory=dict)
    unbuilt: dict[str, str] = field(default_factory=dict)

    def build(self, workload: Workload, w: QuantizedTensor | torch.Tensor) -> None:
        dense = as_bfloat16(w)
        for peer in peers_for(workload, w.device):
            copies = copies_needed(w.nbytes if peer.is_quantized else dense.nbytes, w.device)
            with noting_failure(peer, self.unbuilt):
                self.layers[peer] = [peer.layer(workload, w, dense) for _ in range(copies)]

    def checked(
        self, draws: list[dict[str, Any]], expected: torch.Tensor
    ) -> tuple[dict[str, tuple[Entry, Calls]], dict[str, str]]:
        contenders: dict[str, tuple[Entry, Calls]] = {}
        left_out = dict(self.unbuilt)
        for peer, layers in self.layers.items():
            with noting_failure(peer, left_out):
                calls = [layer(**inputs) for inputs in draws for layer in layers]
                difference = calls[0]().float().view_as(expected) - expected.float()
                distance = float(difference.norm() / expected.float().norm())
                if distance <= peer.tolerance:
                    contenders[peer.name] = Entry(0, distance, peer.version, peer.is_quantized), calls
                else:
                    left_out[peer.name] = f"its output is off by {distance:.2g}"
        return contenders, left_out


@contextmanager
def noting_failure(peer: Peer, reasons: dict[str, str]) -> Generator[None]:
    try:
        yield
    except ImportError as cause:
        reasons[peer.name] = f"{peer.package} is not installed ({cause})"
    except Exception as cause:  # another library's fault should not cost the whole run
        reasons[peer.name] = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}"
