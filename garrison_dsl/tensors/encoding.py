"""Runs a format's `encode`. A slot's elements may lie in several chunks, so each reduction is a pass of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from garrison_dsl.errors import error
from garrison_dsl.ir.expr import Encoded, Expr, Reduce, walk
from garrison_dsl.ir.formats import Assignment, Format
from garrison_dsl.tensors.chunks import Chunk, chunk_shape, chunks, coordinates, working_device
from garrison_dsl.tensors.codes import round_to_codes
from garrison_dsl.tensors.evaluation import PlainArithmetic
from garrison_dsl.tensors.slots import Elements, Slots


def encode(format: Format, tensor: Tensor) -> dict[str, Tensor]:
    """The stored tensor of each top-level member. A plain format rounds to its element type."""
    slots = encode_slots(format, tensor.detach().to(working_device(tensor.device)))
    return {name: stored.to(tensor.device) for name, stored in slots.packed().items()}


def assignments(format: Format) -> tuple[Assignment, ...]:
    if format.element is not None:
        return (Assignment("", Encoded()),)
    if format.encode is None:
        message = f"format '{format.name}' has no encode, so it cannot quantize"
        raise error(message, "add `encode v { ... }` to it, or bind tensors that are already quantized", format.span)
    return format.encode


def encode_slots(format: Format, tensor: Tensor) -> Slots:
    slots = Slots(format, tensor.shape, tensor.device)
    reduced: dict[Expr, Tensor] = {}
    for assignment in assignments(format):
        for node in walk(assignment.value):
            if isinstance(node, Reduce) and node not in reduced:
                reduction = Reduction(slots, node)
                for chunk in chunks(slots.shape, slots.device):
                    reduction.add(chunk, _Encoding(slots, chunk, tensor, reduced)(node.body))
                reduced[node] = reduction.result(torch.float32)
        element = format.paths[assignment.field].field.type
        codes = slots.zero_codes(assignment.field)
        for chunk in chunks(slots.shape, slots.device):
            # The elements of a slot all give it the same value, so one of each run is enough.
            elements = _Encoding(slots, _one_per_run(slots, chunk, assignment.field), tensor, reduced)
            rounded = round_to_codes(elements(assignment.value), element)
            slot, rounded = torch.broadcast_tensors(elements.slot(assignment.field), rounded)
            codes.scatter_(0, slot.reshape(-1), rounded.reshape(-1))
        slots.codes[assignment.field] = codes
    return slots


class Reduction:
    """A `max`, `min` or `mean` for each slot of a field, gathered chunk by chunk."""

    def __init__(self, slots: Slots, node: Reduce) -> None:
        self._slots, self._node = slots, node
        extreme = torch.iinfo(torch.int64).max if node.integer else math.inf
        self._neutral = {"max": -extreme, "min": extreme, "mean": 0}[node.kind]
        dtype = torch.int64 if node.integer else torch.float64
        self._totals = torch.full([slots.count(node.field)], self._neutral, dtype=dtype, device=slots.device)
        self._counts = torch.zeros_like(self._totals) if node.kind == "mean" else None

    def add(self, chunk: Chunk, values: Tensor) -> None:
        """Take in the body's values for the elements of `chunk`."""
        runs = _one_per_run(self._slots, chunk, self._node.field)
        slot = _plain_elements(self._slots, runs).slot(self._node.field).expand(chunk_shape(runs)).reshape(-1)
        values = (values if self._counts is None else values.double()).expand(chunk_shape(chunk))
        how = {"max": "amax", "min": "amin", "mean": "sum"}[self._node.kind]
        self._totals.scatter_reduce_(0, slot, self._reduce_runs(values, runs, how), how)
        if self._counts is not None:
            self._counts.scatter_add_(0, slot, self._reduce_runs(torch.ones_like(values), runs, how))

    def result(self, real: torch.dtype) -> Tensor:
        totals = self._totals if self._counts is None else self._totals / self._counts
        return totals if self._node.integer else totals.to(real)

    def _reduce_runs(self, values: Tensor, runs: Chunk, how: str) -> Tensor:
        """Dense reductions first: a scatter of many elements to one slot is slow on a GPU."""
        for axis, part in enumerate(runs):
            if part.step > 1:
                if missing := -values.shape[axis] % part.step:
                    padding = (0, 0) * (values.dim() - axis - 1) + (0, missing)
                    values = functional.pad(values, padding, value=0)
                    values.narrow(axis, values.shape[axis] - missing, missing).fill_(self._neutral)
                values = getattr(values.unflatten(axis, (-1, part.step)), how)(axis + 1)
        return values.reshape(-1).to(self._totals.dtype)


class _Encoding(Elements[Tensor]):
    def __init__(self, slots: Slots, chunk: Chunk, tensor: Tensor, reduced: dict[Expr, Tensor]) -> None:
        arithmetic = PlainArithmetic(torch.float32, slots.device, encoding=True)
        super().__init__(slots, coordinates(chunk, slots.device), arithmetic)
        self._source, self._reduced = tensor[chunk], reduced

    def leaf(self, expr: Expr) -> Tensor:
        if isinstance(expr, Encoded):
            return self._source.float()
        if isinstance(expr, Reduce):
            return self._reduced[expr].take(self.slot(expr.field))
        return super().leaf(expr)


def _plain_elements(slots: Slots, chunk: Chunk) -> Elements[Tensor]:
    return Elements(slots, coordinates(chunk, slots.device), PlainArithmetic(torch.float32, slots.device))


def _one_per_run(slots: Slots, chunk: Chunk, field: str) -> Chunk:
    """`chunk` with the longest steps such that the elements skipped share the slot of the one before them."""
    subscripts = _plain_elements(slots, chunk).subscripts(field)
    return tuple(
        slice(part.start, part.stop, _run_length(subscripts, axis) or part.stop - part.start)
        for axis, part in enumerate(chunk)
    )


def _run_length(subscripts: Sequence[Tensor], axis: int) -> int:
    """The greatest common divisor of the positions along `axis` where a subscript changes; 0 if none does."""
    length = 0
    for subscript in subscripts:
        if length != 1 and subscript.dim() and subscript.shape[axis] > 1:
            changes = (subscript.diff(dim=axis) != 0).movedim(axis, 0).reshape(subscript.shape[axis] - 1, -1).any(1)
            length = 1 if changes[0] else math.gcd(length, *(changes.nonzero().flatten() + 1).tolist())
    return length
