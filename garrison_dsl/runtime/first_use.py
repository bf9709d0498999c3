"""On a target that has never met its hardware, each kernel is checked once against the reference before it is used."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from garrison_dsl.errors import Error, error
from garrison_dsl.ir.plan import Emitted
from garrison_dsl.language import check_kernel_at
from garrison_dsl.reference import Comparison, compare
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.launch import Call, Values, add_value
from garrison_dsl.runtime.machine import Machine
from garrison_dsl.runtime.preparation import Packs, pack
from garrison_dsl.tensors import Format, bind_arguments, random_inputs
from garrison_dsl.toolchain.cache import cached
from garrison_dsl.toolchain.tools import headers_digest


def check_once(machine: Machine, plan: Emitted) -> None:
    """A pass is remembered in the disk cache. A graph capture cannot wait for a result, so it checks nothing."""
    name, target, on_cuda = plan.request.kernel.name, machine.target.name, machine.device.type == "cuda"
    if on_cuda and torch.cuda.is_current_stream_capturing():
        return

    def check(record: Path) -> None:
        untried = f"Garrison's {target} kernels have been {machine.target.evidence} only, never run on such a GPU"
        warnings.warn(f"{untried}; checking '{name}' against the reference on this one", stacklevel=2)
        comparison = _trial(machine, plan)
        if not comparison.ok:
            fix = "do not use this kernel here; please report it with the output of `garrison selftest`"
            raise error(f"'{name}' gives wrong values on this {target} device: {comparison}", fix)
        record.write_text(str(comparison))

    device = torch.cuda.get_device_name(machine.device) if on_cuda else machine.device.type
    cached([device, target, headers_digest(), *(program.text for program in plan.programs)], ".checked", check)


def _trial(machine: Machine, plan: Emitted) -> Comparison:
    """The same kernel and tiling on random values, because the original weights may be gone."""
    kernel, few = plan.request.kernel, _few_rows(plan)
    inputs = random_inputs(kernel, {**plan.request.sizes, **few}, 0, machine.device)
    bound, values = bind_arguments(kernel, (), inputs), Values()
    for name, value in inputs.items():
        add_value(values, name, value)
    scalars = frozenset(argument.name for argument in kernel.arguments if not argument.shape)
    request = replace(plan.request, expected_sizes=few, numbers=scalars)
    packs = pack(machine, request, values) if request.prepared else Packs(request)
    trial = plans.emitted(packs.request, plan.tiling if packs.request == request else None)
    output = Call(machine, trial, bound.sizes, Format(kernel.output.tensor.format))({**values, **packs.values})
    return compare(kernel, bound, output, trial.precision)


def _few_rows(plan: Emitted) -> Mapping[str, int]:
    request = plan.request
    few = {name: min(size, 2 * plan.tiling.block_m + 3) for name, size in request.expected_sizes.items()}
    try:
        check_kernel_at(request.kernel, {**request.sizes, **few})
    except Error:
        return request.expected_sizes
    return few
