"""Checks and times whole blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from garrison_dsl.backends.parallel import build_all
from garrison_dsl.bench.block_peers import BLOCK_PEERS
from garrison_dsl.bench.block_workloads import WEIGHTS, BlockWorkload, Model
from garrison_dsl.bench.measure import OURS, ROUTINGS, Entry, Result, Rivals, noting_failure
from garrison_dsl.bench.peers import as_bfloat16
from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir import kernels
from garrison_dsl.language import check_kernel_at, loads_module
from garrison_dsl.passes.parts import requests_of
from garrison_dsl.plan.chain import Chain
from garrison_dsl.plan.launch import Program
from garrison_dsl.plan.results import Request
from garrison_dsl.reference import compare
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.kernel import Kernel
from garrison_dsl.runtime.machine import machine_for
from garrison_dsl.runtime.preparation import held_bytes
from garrison_dsl.runtime.timing import copies_needed, microseconds
from garrison_dsl.tensors import bind_arguments, random_inputs

_SUSTAINED = 0.87  # of the tensor cores' rate, as cuBLAS reaches: on an H100, 800 TFLOP/s in bfloat16


def measure_blocks(workloads: Mapping[str, BlockWorkload], target: Target, device: torch.device) -> list[Result]:
    """Other devices than CUDA's take only the cells of up to 16 rows."""
    target = machine_for(device, target).target
    jobs = [
        (name, workload, model if target.backend == "cuda" else replace(model, rows=model.rows[:2]))
        for name, workload in workloads.items()
        for model in workload.models
    ]
    build_all([program for *_, model in jobs for program in _programs(model, target)], target)
    results = (result for job in jobs for result in _cells(*job, target, device))
    cells = sum(len(model.rows) for *_, model in jobs)
    return list(tqdm(results, "timing", cells, leave=False, unit="cell", disable=None))


def routing(tokens: int, slots: int, experts: int, is_skewed: bool, seed: int) -> Tensor:
    """Each token's experts, all different. If skewed, half of them are among the first tenth of the experts."""
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(seed))
    if is_skewed:
        busy = max(round(experts / 10), slots // 2)
        favoured = scores[:, :busy].topk(slots // 2).indices
        scores[:, :busy] = -1
        scores.scatter_(1, favoured, 2.0)
    return scores.topk(slots).indices.int()


def _kernel(model: Model) -> kernels.Kernel:
    if model.is_routed and not 0 < model.sizes["J"] <= model.sizes["E"]:
        raise error(f"a token cannot take J={model.sizes['J']} of E={model.sizes['E']} experts", "give a J from 1 to E")
    if 0 in (*model.sizes.values(), *model.rows):
        raise error("a block with a size of 0 has nothing to time", "give positive sizes in --dims")
    [kernel] = loads_module(model.text).kernels.values()
    return kernel


def requests_for(model: Model, rows: int, target: Target) -> list[Request]:
    """One for each part of the block."""
    ir = _kernel(model)
    fixed = {name: size for name, size in model.sizes.items() if name in ir.sizes}
    check_kernel_at(ir, {**fixed, "M": rows})
    return requests_of(Request(ir, target, fixed, {"M": rows}, WEIGHTS))


def _programs(model: Model, target: Target) -> Iterator[Program]:
    for rows in model.rows:
        for request in requests_for(model, rows, target):
            yield from plans.emitted(request).all_programs


def _cells(name: str, workload: BlockWorkload, model: Model, target: Target, device: torch.device) -> Iterator[Result]:
    ir = _kernel(model)
    rest = [each.name for each in ir.arguments if each.name not in WEIGHTS]
    weights: dict[str, Any] = random_inputs(ir, {**model.sizes, "M": 1}, 0, device, only=WEIGHTS)
    stored = sum(each.nbytes for each in weights.values())
    copies = range(copies_needed(stored, device))
    ours = [Kernel(ir, target).prepare(**weights) for _ in copies]
    held = held_bytes(*ours[0].tensors.values())
    rivals = Rivals()
    if peers := [BLOCK_PEERS[each] for each in workload.peers if device.type == "cuda"]:
        dense = {key: as_bfloat16(value) for key, value in weights.items()}
        for peer in peers:
            with noting_failure(peer, rivals.unbuilt):
                rivals.layers[peer] = [peer.layer(model, weights, dense) for _ in copies]
        del dense
    for rows in model.rows:
        sizes = {"M": rows, **model.sizes}
        draws: list[dict[str, Any]] = [random_inputs(ir, sizes, 1, device, only=rest)]
        if model.is_routed:
            routed = partial(routing, rows, sizes["J"], sizes["E"], workload.is_skewed)
            draws = [draws[0] | {"ids": routed(seed).flatten().to(device)} for seed in range(ROUTINGS)]
        bound = ours[0]._bind((), draws[0])
        chain, (output, lets) = ours[0]._chain(bound), ours[0]._observed(bound)
        comparison = compare(ir, bind_arguments(ir, (), draws[0] | weights), output, chain.precision, lets)
        if not comparison.ok:
            raise error(f"{name} at {sizes} fails its check: {comparison}", "report this, with the GPU's name")
        others, left_out = rivals.checked(draws, output[-1] if ir.returned else output)
        del output, lets
        calls = [partial(each, *(inputs[key] for key in rest)) for inputs, each in itertools.product(draws, ours)]
        contenders = {OURS: (Entry(0, comparison.relative_error), calls), **others}
        times = microseconds([own for _, own in contenders.values()], device)
        entries = {key: replace(entry, microseconds=time) for (key, (entry, _)), time in zip(contenders.items(), times)}
        tilings = "; ".join(str(part.tiling) for part in chain.parts if part.gemms)
        floor = _floor(chain, weights, draws)
        yield Result(name, sizes, entries, left_out, stored, held, chain.main.path, tilings, floor)


def _floor(chain: Chain, weights: Mapping[str, Any], draws: list[dict[str, Any]]) -> float | None:
    """The longer of the times to read the weights that the rows meet and to multiply. Activations count for nothing."""
    target, cores = chain.main.request.target, chain.main.tensor_cores
    if cores is None or target.assembled_for:
        return None
    rows, share = len(draws[0].get("ids", draws[0]["x"])), 1.0
    if "ids" in draws[0]:
        share = sum(len(each["ids"].unique()) for each in draws) / len(draws) / weights["down"].shape[0]
    products = rows * sum(each.shape[-2] * each.shape[-1] for each in weights.values())
    rate = max(each.macs_per_clock for each in cores.instructions) * target.sm_count * target.clocks_per_us * _SUSTAINED
    return max(share * sum(each.nbytes for each in weights.values()) / target.dram_bytes_per_us, products / rate)
