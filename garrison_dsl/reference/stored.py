"""What a tensor may hold after values that are only known within intervals are encoded."""

from __future__ import annotations

import torch
from torch import Tensor

from garrison_dsl.ir.expr import Encoded, Expr, FieldValue, Reduce, Round, walk
from garrison_dsl.reference.intervals import Interval, IntervalArithmetic
from garrison_dsl.tensors.chunks import coordinates, whole
from garrison_dsl.tensors.encoding import Reduction, assignments
from garrison_dsl.tensors.evaluation import PlainArithmetic
from garrison_dsl.tensors.slots import Elements, Slots

_SCALE_SLACK = 2.0**-16  # a float32 mean is added up in an order that the language leaves open


def stored_interval(source: Interval, slots: Slots, own_scales: bool) -> tuple[Interval, Tensor]:
    """The decoded values that `encode` can lead to, by running it on intervals.

    With `own_scales`, the shared fields of `slots` are taken as they are, so that the result reflects the tensor's own
    scales. The mask marks the elements under one that `encode` could not have given.
    """
    wrong = torch.zeros(slots.shape, dtype=torch.bool, device=slots.device)
    encoding = _IntervalEncoding(slots, source)
    positions = coordinates(whole(slots.shape), slots.device)
    decoding = Elements(slots, positions, IntervalArithmetic(PlainArithmetic(torch.float64, slots.device)))
    per_element: set[Expr] = {Encoded()}
    for assignment in assignments(slots.format):
        name = assignment.field
        field = FieldValue(name, slots.format.paths[name].field.type)
        allowed = encoding(Round(field.type, assignment.value))
        if name in slots.bounds:
            allowed = allowed.map(lambda values, top=slots.bounds[name] - 1: values.clamp(0, top))
        if _uses_any(assignment.value, per_element):
            per_element.add(field)
        elif own_scales:
            own = encoding.stored_value(name)
            slack = _SCALE_SLACK * allowed.value.abs()
            fits = (allowed.low - slack <= own) & (own <= allowed.high + slack)
            fits |= (own.isnan() & allowed.value.isnan()) | encoding(assignment.value).unbounded
            # Zeros mean the same under any finite scale.
            wrong |= ~fits & ~((source.value == 0) & own.isfinite())
            allowed = Interval(own, own, own)
        encoding.define(field, allowed)
        decoding.define(field, allowed)
    return decoding(slots.format.decode).map(lambda values: values.double().expand(slots.shape)), wrong


class _IntervalEncoding(Elements[Interval]):
    def __init__(self, slots: Slots, source: Interval) -> None:
        arithmetic = IntervalArithmetic(PlainArithmetic(torch.float64, slots.device, encoding=True))
        super().__init__(slots, coordinates(whole(slots.shape), slots.device), arithmetic)
        self.define(Encoded(), source)

    def leaf(self, expr: Expr) -> Interval:
        if not isinstance(expr, Reduce):
            return super().leaf(expr)
        slot = self.slot(expr.field)

        def reduced(values: Tensor) -> Tensor:
            reduction = Reduction(self.slots, expr)
            reduction.add(whole(self.slots.shape), values)
            return reduction.result(torch.float64).take(slot)

        result = self(expr.body).map(reduced)
        return result.rounded() if expr.kind == "mean" else result


def _uses_any(expr: Expr, leaves: set[Expr]) -> bool:
    """Whether one of `leaves` occurs outside every reduction."""
    return not leaves.isdisjoint(walk(expr, stop=lambda each: isinstance(each, Reduce)))
