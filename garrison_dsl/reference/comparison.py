"""Checks an output against the reference, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.ir.expr import Encoded, Round
from garrison_dsl.ir.kernels import Kernel
from garrison_dsl.ir.precision import Precision
from garrison_dsl.ir.types import FloatType
from garrison_dsl.reference.intervals import Interval, IntervalArithmetic
from garrison_dsl.reference.output import output_intervals
from garrison_dsl.reference.reads import Call, empty_interval, store
from garrison_dsl.reference.stored import stored_interval
from garrison_dsl.tensors.arguments import Bound, shape_at
from garrison_dsl.tensors.binding import describe, holds_words, is_dense
from garrison_dsl.tensors.bits import stored_shape
from garrison_dsl.tensors.chunks import Chunk, chunks
from garrison_dsl.tensors.codes import spacing
from garrison_dsl.tensors.quantized import QuantizedTensor
from garrison_dsl.tensors.slots import Slots

Intervals = Iterable[tuple[Chunk, Interval]]


@dataclass(frozen=True)
class Mismatch:
    coordinate: tuple[int, ...]
    got: float
    expected: float
    bound: float


@dataclass(frozen=True)
class Comparison:
    """`worst` is the largest |error| / bound. The other errors leave out elements that are not finite."""

    elements: int
    mismatches: int
    first: Mismatch | None
    worst: float
    max_error: float
    relative_error: float

    @property
    def ok(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        errors = (
            f"relative error {self.relative_error:.2e}, largest error {self.max_error:.2e}, "
            f"worst element at {self.worst:.3g} of its bound"
        )
        if (first := self.first) is None:
            return f"all {self.elements} elements are within the error bound: {errors}"
        return (
            f"{self.mismatches} of {self.elements} elements are outside the error bound: {errors}\n"
            f"the first is {list(first.coordinate)}: got {first.got:.9g}, "
            f"expected {first.expected:.9g} within {first.bound:.3g}"
        )


@dataclass(frozen=True)
class _Allowance:
    """`excused` marks the elements that are right although they, or their expected values, are not finite."""

    expected: Tensor
    bound: Tensor
    excused: Tensor


def compare(kernel: Kernel, bound: Bound, output: Tensor | QuantizedTensor, precision: Precision) -> Comparison:
    """`output` is a tensor of the stored dtype and shape, or a quantized tensor if the kernel's output has a format."""
    _check_output(kernel, bound, output)
    call = Call(kernel, bound, bounded=True)
    return _compare(call, output_intervals(call, precision), output)


def comparer(kernel: Kernel, bound: Bound, precision: Precision) -> Callable[[Tensor | QuantizedTensor], Comparison]:
    """`compare` for many outputs of one call. The reference is worked out once, and held in memory."""
    call = Call(kernel, bound, bounded=True)
    return partial(_compare, call, list(output_intervals(call, precision)))


def _compare(call: Call, intervals: Intervals, output: Tensor | QuantizedTensor) -> Comparison:
    slots = call.unpacked(call.kernel.output.tensor, output)
    actual = slots.decoded(torch.float64)
    mismatches, first, worst, max_error, squared_error, squared_size = 0, None, 0.0, 0.0, 0.0, 0.0
    for chunk, allowance in _allowances(call, slots, actual, intervals):
        got, expected, limit = torch.broadcast_tensors(actual[chunk], allowance.expected, allowance.bound)
        finite = got.isfinite() & expected.isfinite()
        errors = (got - expected).abs().where(finite, 0.0)
        ratios = (errors / limit).nan_to_num(math.inf, posinf=math.inf).where(errors > 0, 0.0)
        ratios = ratios.where(finite | allowance.excused, math.inf)
        bad = ratios > 1
        mismatches += int(bad.sum())
        if mismatches and first is None:
            inside = tuple(bad.nonzero()[0].tolist())
            coordinate = tuple(part.start + offset for part, offset in zip(chunk, inside))
            first = Mismatch(coordinate, float(got[inside]), float(expected[inside]), float(limit[inside]))
        worst, max_error = max(worst, float(ratios.max())), max(max_error, float(errors.max()))
        squared_error += float(errors.square().sum())
        squared_size += float(expected.where(finite, 0.0).square().sum())
    relative = math.sqrt(squared_error / squared_size) if squared_size else math.inf if squared_error else 0.0
    return Comparison(actual.numel(), mismatches, first, worst, max_error, relative)


def _check_output(kernel: Kernel, bound: Bound, output: object) -> None:
    format, shape = kernel.output.tensor.format, shape_at(kernel.output.tensor, bound.sizes)
    if format.element is None:
        wanted = f"{format.name}{list(shape)}"
        fits = isinstance(output, QuantizedTensor) and (output.format._ir, output.shape) == (format, shape)
    else:
        field = format.paths[""].field
        words = stored_shape(Slots(format, shape, bound.device).storage, field)
        wanted = f"{field.word}{list(words)}"
        fits = is_dense(output) and holds_words(output, field.word) and tuple(output.shape) == words
    if not fits:
        found = repr(output) if isinstance(output, QuantizedTensor) else describe(output)
        message = f"the output of '{kernel.name}' must be {wanted}, but it is {found}"
        raise error(message, "give what the kernel returns for these arguments", kernel.output.tensor.span)


def _allowances(call: Call, slots: Slots, actual: Tensor, intervals: Intervals) -> Iterator[tuple[Chunk, _Allowance]]:
    element = slots.format.element
    if isinstance(element, FloatType) and element.bits > 8:
        for chunk, source in intervals:
            yield chunk, _after_overflowing(source, element, actual[chunk])
    elif element is not None:
        for chunk, source in intervals:
            stored = IntervalArithmetic(call.plain).apply(Round(element, Encoded()), [source])
            yield chunk, _after_saturating(source, stored.map(Tensor.double), actual[chunk])
    elif actual.numel():
        # Scales join elements of different chunks.
        source = empty_interval(slots.shape, call.device)
        for chunk, part in intervals:
            store(source, chunk, part)
        stored = stored_interval(source, slots, trust_scales=True)
        for chunk in chunks(slots.shape, call.device):
            yield chunk, _after_saturating(source[chunk], stored[chunk], actual[chunk])


def _after_overflowing(source: Interval, element: FloatType, got: Tensor) -> _Allowance:
    radius = source.radius
    half_ulp = spacing(source.value.abs() + radius, element) / 2
    overflow = element.largest + math.ldexp(1, math.frexp(element.largest)[1] - element.man - 2)
    overflowed = ((got == math.inf) & (source.high >= overflow)) | ((got == -math.inf) & (source.low <= -overflow))
    excused = overflowed | source.unbounded | (~got.isfinite() & ~source.value.isfinite())
    return _Allowance(source.value, (radius + half_ulp).where(source.value.isfinite(), 0.0), excused)


def _after_saturating(source: Interval, stored: Interval, got: Tensor) -> _Allowance:
    # Storing may turn a NaN or an infinity into a number, and spread a NaN over a block.
    expected = source.value.where(source.value.isfinite() & stored.value.isfinite(), stored.value)
    bound = torch.maximum((stored.low - expected).abs(), (stored.high - expected).abs())
    excused = source.unbounded | stored.unbounded | (~got.isfinite() & ~expected.isfinite())
    return _Allowance(expected, bound, excused)
