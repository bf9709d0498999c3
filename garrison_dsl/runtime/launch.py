"""Launching a plan at fixed sizes. All that the sizes decide is worked out once, so that a call only allocates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from garrison_dsl.errors import error
from garrison_dsl.ir.expr import constant
from garrison_dsl.ir.lowered import MOST_INDEX, field_key
from garrison_dsl.ir.storage import Storage
from garrison_dsl.plan.launch import Launch
from garrison_dsl.plan.results import Emitted
from garrison_dsl.plan.work import GRID
from garrison_dsl.runtime.machine import Machine
from garrison_dsl.tensors import Format, QuantizedTensor, torch_dtype

Values = dict[str, Any]  # by a parameter's key


def add_value(values: Values, name: str, value: Any) -> None:
    """Kernels read dense tensors that start on a 16-byte boundary. Any other is copied first."""
    if isinstance(value, QuantizedTensor):
        for field, tensor in value.fields.items():
            add_value(values, field_key(name, field), tensor)
        return
    if isinstance(value, torch.Tensor):
        if value.requires_grad:
            value = value.detach()
        try:
            address = value.data_ptr()
        except RuntimeError:
            address = 0
        if not address and value.numel():
            fix = "give a dense tensor with values, not a sparse, meta, traced or freed one; to trace, use gq.nn"
            raise error(f"'{name}' has no memory that a kernel could read", fix)
        if address % 16 or not value.is_contiguous() or value.is_neg():
            value = _dense_copy(value)
    values[name] = value


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_mps and tensor.is_floating_point() and tensor.itemsize == 1:  # MPS may lack a copy for the type
        return _dense_copy(tensor.view(torch.uint8)).view(tensor.dtype)
    return tensor.clone(memory_format=torch.contiguous_format)


class Step:
    """One launch at fixed sizes. Its integer arguments and its grid are filled in once."""

    def __init__(self, machine: Machine, launch: Launch, sizes: Mapping[str, int]) -> None:
        program, known = launch.program, launch.sizes(sizes)
        if max(known.values()) > MOST_INDEX:
            message = f"a call is limited to {MOST_INDEX} rows, tiles, K tiles and 16-byte chunks of activations"
            raise error(message, "split the batch")
        ctas = known[GRID.name]
        self._function = machine.load(program) if ctas else None
        fixed = (known.get(each.key) if each.dtype == "int32" else None for each in program.parameters)
        self._arguments: list[Any] = [*fixed, ctas]
        self._tensors = [(index, each.key) for index, each in enumerate(program.parameters) if each.dtype == "tensor"]
        kinds = {"int64": int, "float32": float}
        self._numbers = [
            (i, each.key, kinds[each.dtype]) for i, each in enumerate(program.parameters) if each.dtype in kinds
        ]

    def __call__(self, values: Values) -> None:
        if self._function:
            arguments = self._arguments.copy()
            for index, key in self._tensors:
                arguments[index] = values[key]
            for index, key, kind in self._numbers:
                arguments[index] = kind(values[key])
            self._function(*arguments)


class Call:
    """A plan at fixed sizes. Each call allocates the output and the workspace, and runs the launches."""

    def __init__(self, machine: Machine, plan: Emitted, sizes: Mapping[str, int], format: Format) -> None:
        self.device, output, launches = machine.device, plan.epilogue.tensor, plan.launches
        self._format, self._shape = format, tuple(constant(size, sizes) for size in output.shape)
        if math.prod(self._shape[:-1]) > MOST_INDEX:
            raise error(f"a call is limited to {MOST_INDEX} rows", "split the batch")
        self._outputs = [
            (name, field_key(output.name, name), tuple(map(constant, stored.shape)), torch_dtype(stored.word))
            for name, stored in Storage(output.format, self._shape).tensors.items()
        ]
        empty = 0 in self._shape
        self._launches = [] if empty else [Step(machine, launch, sizes) for launch in launches.run]
        self._zeroes_output = launches.zeroes_output or empty
        self._unused: Values = {}
        self._scratch = []
        for scratch in () if empty else launches.workspace:
            if words := -(-constant(scratch.bytes, sizes) // 4):
                self._scratch.append((scratch.key, words, torch.zeros if scratch.zeroed else torch.empty))
            else:
                self._unused[scratch.key] = torch.empty(0, device=self.device)

    def __call__(self, values: Values) -> torch.Tensor | QuantizedTensor:
        device, fields = self.device, {}
        values.update(self._unused)
        for name, key, shape, dtype in self._outputs:
            tensor = (
                _zeros(shape, dtype, device) if self._zeroes_output else torch.empty(shape, dtype=dtype, device=device)
            )
            values[key] = fields[name] = tensor
        for key, words, allocate in self._scratch:
            values[key] = allocate(words, dtype=torch.int32, device=device)
        for launch in self._launches:
            launch(values)
        return fields[""] if "" in fields else QuantizedTensor(self._format, fields, self._shape)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Padded to whole words, because codes are OR-ed into it a word at a time."""
    size = math.prod(shape) * dtype.itemsize
    return torch.zeros(-(-size // 8) * 8, dtype=torch.uint8, device=device)[:size].view(dtype).view(shape)
