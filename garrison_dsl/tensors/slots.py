"""A format's fields with one code per slot, and the values that its elements read from them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from garrison_dsl.ir.expr import Expr, FieldValue, Index, constant
from garrison_dsl.ir.formats import Format
from garrison_dsl.ir.storage import Storage
from garrison_dsl.tensors.bits import pack, unpack
from garrison_dsl.tensors.chunks import chunks, coordinates
from garrison_dsl.tensors.codes import code_dtype, values_of
from garrison_dsl.tensors.evaluation import Arithmetic, Evaluator, Number, PlainArithmetic


class Slots:
    """`codes[field]` is flat, in row-major order over `extents[field]`, which begin with the leading sizes."""

    def __init__(self, format: Format, shape: Sequence[int], device: torch.device) -> None:
        self.format, self.shape, self.device = format, tuple(shape), device
        self.storage = storage = Storage(format, self.shape)
        self.leading = len(storage.leading)
        self.extents = {
            name: (*self.shape[: self.leading], *(constant(e) for each in path.members for e in storage.extents(each)))
            for name, path in format.paths.items()
        }
        self.bounds = {
            name: constant(storage.sized(path.field.bound))
            for name, path in format.paths.items()
            if path.field.bound is not None
        }
        self.codes: dict[str, Tensor] = {}

    @staticmethod
    def unpacked(format: Format, shape: Sequence[int], fields: Mapping[str, Tensor], device: torch.device) -> Slots:
        slots = Slots(format, shape, device)
        for member in format.members:
            slots.codes |= unpack(slots.storage, member, fields[member.name].detach().to(device))
        return slots

    def packed(self) -> dict[str, Tensor]:
        return {member.name: pack(self.storage, member, self.codes, self.device) for member in self.format.members}

    def count(self, field: str) -> int:
        return math.prod(self.extents[field])

    def zero_codes(self, field: str) -> Tensor:
        bits = self.format.paths[field].field.type.bits
        return torch.zeros(self.count(field), dtype=code_dtype(bits), device=self.device)

    def decoded(self, real: torch.dtype) -> Tensor:
        """Every element's value, with the reals of `decode` computed in `real`."""
        arithmetic = PlainArithmetic(real, self.device)
        values = torch.empty(self.shape, dtype=real, device=self.device)
        for chunk in chunks(self.shape, self.device):
            values[chunk] = Elements(self, coordinates(chunk, self.device), arithmetic)(self.format.decode)
        return values


class Elements(Evaluator[Number]):
    """Evaluates a format's expressions at some coordinates: one tensor of positions per axis, all in range."""

    def __init__(self, slots: Slots, positions: Sequence[Tensor], arithmetic: Arithmetic[Number]) -> None:
        format, own = slots.format, slice(slots.leading, None)
        given: dict[Expr, Tensor | int] = dict(zip(map(Index, format.indices), positions[own]))
        given.update(zip(format.sizes, slots.shape[own]))
        super().__init__(arithmetic, given)
        self.slots = slots
        self._leading = positions[: slots.leading]

    def subscripts(self, field: str) -> list[Tensor]:
        """One value per entry of the field's extents."""
        return [*self._leading, *map(self.value, self.slots.format.paths[field].subscripts)]

    def slot(self, field: str) -> Tensor:
        extents = self.slots.extents[field]
        # Terms of one shape are added first, so that few additions run over all the elements.
        by_shape: dict[torch.Size, Tensor] = {}
        for axis, subscript in enumerate(self.subscripts(field)):
            term = subscript * math.prod(extents[axis + 1 :])
            by_shape[term.shape] = by_shape[term.shape] + term if term.shape in by_shape else term
        first, *others = sorted(by_shape.values(), key=Tensor.numel) or [self.arithmetic.plain.constant(0)]
        return sum(others, first)

    def stored_value(self, field: str) -> Tensor:
        element = self.slots.format.paths[field].field.type
        values = values_of(self.slots.codes[field].take(self.slot(field)), element, self.arithmetic.plain.real)
        return values.clamp(0, self.slots.bounds[field] - 1) if field in self.slots.bounds else values

    def leaf(self, expr: Expr) -> Number:
        if isinstance(expr, FieldValue):
            return self.arithmetic.exact(self.stored_value(expr.name))
        return super().leaf(expr)
