"""Formats, as users hold them: on a GPU, `quantize` runs generated kernels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch

from garrison_dsl import tensors
from garrison_dsl.ir import formats, kernels
from garrison_dsl.ir.expr import Index, Read, Size, walk
from garrison_dsl.ir.types import BFLOAT16, FLOAT16, FLOAT32, FloatType
from garrison_dsl.passes.pipeline import lower
from garrison_dsl.plan.launch import Program
from garrison_dsl.plan.results import Emitted, Request
from garrison_dsl.runtime.first_use import check_once
from garrison_dsl.runtime.launch import Call, Values, add_value
from garrison_dsl.runtime.machine import Machine, machine_for
from garrison_dsl.tensors.binding import checked_shape, is_dense

_SOURCES = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


@dataclass(frozen=True, repr=False)
class Format(tensors.Format):
    _files: tuple[str, ...] = field(default=(), compare=False)  # its spec's texts, which a saved model records

    def quantize(self, tensor: torch.Tensor) -> tensors.QuantizedTensor:
        on_gpu = is_dense(tensor) and (tensor.is_cuda or tensor.is_mps)
        if on_gpu and tensor.is_floating_point() and self._ir.encode:
            return quantize_on(machine_for(tensor.device), self, tensor)
        return super().quantize(tensor)


def quantize_on(machine: Machine, format: tensors.Format, tensor: torch.Tensor) -> tensors.QuantizedTensor:
    shape = checked_shape(format._ir, tensor.shape)
    tensor = tensor if tensor.dtype in _SOURCES else tensor.float()
    values: Values = {}
    add_value(values, "x", tensor)
    result = _call(machine, format, _SOURCES[tensor.dtype], shape)(values)
    assert isinstance(result, tensors.QuantizedTensor)
    return result


def quantizing_programs(machine: Machine, format: tensors.Format, tensor: torch.Tensor) -> tuple[Program, ...]:
    """What `quantize_on` launches."""
    return _plan_at(machine, format._ir, _SOURCES.get(tensor.dtype, FLOAT32), tuple(tensor.shape)).programs


@lru_cache(maxsize=1024)
def _call(machine: Machine, format: tensors.Format, source: FloatType, shape: tuple[int, ...]) -> Call:
    sizes = {f"D{axis}": size for axis, size in enumerate(shape)}
    plan = _plan_at(machine, format._ir, source, shape)
    if machine.is_untried and 0 not in shape:
        dynamic = {name: size for name, size in sizes.items() if name not in plan.request.sizes}
        check_once(machine, replace(plan, request=replace(plan.request, expected_sizes=dynamic)))
    return Call(machine, plan, sizes, format)


def _plan_at(machine: Machine, format: formats.Format, source: FloatType, shape: tuple[int, ...]) -> Emitted:
    static = _static_axes(format, len(shape))
    return _plan(machine, format, source, tuple(size if axis in static else None for axis, size in enumerate(shape)))


@lru_cache(maxsize=256)
def _plan(machine: Machine, format: formats.Format, source: FloatType, static: tuple[int | None, ...]) -> Emitted:
    names, indices = (tuple(f"{stem}{axis}" for axis in range(len(static))) for stem in "Di")
    shape, sizes = tuple(map(Size, names)), {name: size for name, size in zip(names, static) if size is not None}
    argument = kernels.Tensor("x", formats.Format.plain(source, len(shape)), shape)
    output = kernels.Definition(
        kernels.Tensor("y", format, shape), indices, Read("x", tuple(map(Index, indices)), False)
    )
    return lower(
        Request(kernels.Kernel("quantize", (argument,), (), output, names, tuple(sizes)), machine.target, sizes)
    )


def _static_axes(format: formats.Format, rank: int) -> set[int]:
    """The last axis, and any whose size the format computes with."""
    roots = [assignment.value for assignment in format.encode or ()]
    for path in format.paths.values():
        roots += [*path.subscripts, *filter(None, [path.field.bound])]
    used, leading = set(walk(*roots)), rank - len(format.indices)
    return {rank - 1, *(leading + axis for axis, size in enumerate(format.sizes) if size in used)}
