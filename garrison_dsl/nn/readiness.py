"""Compiling ahead. The first layer that is called on a GPU has the kernels of all the others built along with its own.

Packing may find values that call for another recipe than the one foreseen here. That layer then builds its own.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from garrison_dsl.backends.parallel import build_all
from garrison_dsl.errors import Error
from garrison_dsl.ir.formats import Format
from garrison_dsl.language import check_kernel_at
from garrison_dsl.nn.kernels import FLOATS, Variant, kernel_for
from garrison_dsl.nn.prepared import LayerKernel
from garrison_dsl.plan.launch import Program
from garrison_dsl.plan.results import Request
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.machine import Machine

Need = tuple[Format, tuple[int, ...], Variant]  # a weight's format and shape, and how it is used

LAYERS: weakref.WeakSet[Any] = weakref.WeakSet()  # every quantized layer that is alive
_FORESEEN: set[tuple[Machine, Need]] = set()
_BUILT: set[tuple[Machine, Request]] = set()
_LOADED: set[tuple[Machine, Request]] = set()


def builds_ahead(machine: Machine) -> bool:
    """Elsewhere a layer has one kernel or two, or an emulator builds them."""
    return machine.device.type == "cuda"


def before_packing(machine: Machine, need: Need) -> None:
    if builds_ahead(machine) and (machine, need) not in _FORESEEN:
        variant, needs = need[2], [need]
        for layer in list(LAYERS):
            weight, bias = layer._weight, None if variant.transposed else layer._fused_bias()
            if weight.device == machine.device and (bias is None or bias.dtype in FLOATS):
                own = weight.variant(variant.dtype, None if bias is None else bias.dtype, variant.transposed)
                needs.append((weight.format._ir, weight.shape, own))
        build_ahead(machine, needs)


def build_ahead(machine: Machine, needs: Iterable[Need], others: Iterable[Program] = ()) -> None:
    """In one batch, all that these weights need for any number of rows, and some other programs."""
    new = [need for need in dict.fromkeys(needs) if (machine, need) not in _FORESEEN]
    programs, requests = list(others), []
    for need in new:
        with suppress(Error):  # that layer's own call says what is wrong
            if request := _request(machine, *need):
                # An input gradient usually reads the forward kernel's packed tiles.
                packers = () if need[2].transposed else plans.preparation(request).launches
                programs += [*(launch.program for launch in packers), *programs_of(request)]
                requests.append(request)
    build_all(programs, machine.target)
    if len(new) > 1:
        gc.collect()  # planning a model has brought a full collection near, which would pause one of its early calls
    _FORESEEN.update((machine, need) for need in new)
    _BUILT.update((machine, request) for request in requests)


def after_packing(kernel: LayerKernel, shape: tuple[int, ...], variant: Variant) -> None:
    if not kernel.settled or not builds_ahead(kernel.settled[0]) or kernel.settled in _LOADED:
        return
    machine, request = kernel.settled
    if kernel.settled not in _BUILT:
        build_all(programs_of(request), machine.target)
    device = machine.device
    smallest = [torch.zeros(1, shape[-2 if variant.transposed else -1], dtype=variant.dtype, device=device)]
    smallest += [torch.zeros(1, 1, dtype=torch.int32, device=device)] if variant.routed else []
    smallest += [torch.zeros(shape[:-1], dtype=variant.bias, device=device)] if variant.bias else []
    kernel.load_tilings(*smallest)
    _LOADED.add(kernel.settled)


def programs_of(request: Request) -> list[Program]:
    """All that a layer's calls can launch."""
    every = (plans.emitted(request, tiling, is_shortlisted=True) for tiling in plans.shortlist(request))
    return [program for plan in every for program in plan.programs]


def _request(machine: Machine, format: Format, shape: tuple[int, ...], variant: Variant) -> Request | None:
    """What `prepare` will start from. None if the packing depends on the number of rows."""
    kernel, sizes = kernel_for(format, variant), dict[str, int](zip("KNE", reversed(shape)))
    if not sizes.keys() >= set(kernel.static_sizes) or 0 in shape:
        return None
    expected = {name: 1 for name in kernel.sizes if name not in sizes}
    check_kernel_at(kernel, sizes | expected)
    numbers = frozenset(["a"] if variant.static_scale else [])
    return Request(kernel, machine.target, sizes, expected, numbers | {"w"}, numbers)
