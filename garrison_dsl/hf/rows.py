"""Passes quantized weights through code that rearranges float ones, such as transformers' weight converters.

Each weight is stood in for by a narrow tensor of its rows' numbers. Where the code only stacks, joins, cuts or permutes
rows, the numbers that come out say how to do the same to the codes. Where it does anything else, they are spoilt.
"""

from __future__ import annotations

import itertools
import math
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from garrison_dsl.errors import Error
from garrison_dsl.ir.expr import Index, walk
from garrison_dsl.ir.formats import Field, Format
from garrison_dsl.nn.splitting import split
from garrison_dsl.nn.weight import Usage
from garrison_dsl.tensors import QuantizedTensor

# A row's number is `value // 8`, and `value % 8` counts its columns. Their count is prime, so no reshape cuts it.
_COLUMNS, _STRIDE = 7, 8


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight [..., N, K] in parts that follow each other along N, as an expert's gate and up projections do."""

    parts: tuple[QuantizedTensor, ...]
    usage: Usage = Usage()
    transposed: bool = False  # whether the code transposed it to [..., K, N]

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, _, columns = self.parts[0].shape
        return *leading, sum(part.shape[-2] for part in self.parts), columns

    def dequantize(self) -> Tensor:
        values = torch.cat([part.dequantize() for part in self.parts], dim=-2)
        return values.mT.contiguous() if self.transposed else values


Values = dict[str, Tensor | Quantized]


def rearranged(function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], inputs: Values) -> Values:
    """The function's results, quantized where the inputs' codes can be moved there, and in floats otherwise."""
    sources = {name: each for name, each in inputs.items() if isinstance(each, Quantized)}
    if len(sources) == len(inputs):
        rows = _Rows(list(sources.values()))
        try:
            results = function({name: rows.numbers(place) for place, name in enumerate(sources)})
        except Exception:  # the code is not ours, and fails in any way on tensors this narrow
            results = {}
        moved = {name: each for name, numbers in results.items() if (each := rows.weight_for(numbers))}
        if moved and len(moved) == len(results):
            return dict(moved)
    floats = function({name: each if isinstance(each, Tensor) else each.dequantize() for name, each in inputs.items()})
    if sources:
        message = f"'{next(iter(floats), next(iter(sources)))}' and its like are dequantized"
        reason = "their parts differ in format, or transformers rearranges them in a way that the codes cannot follow"
        warnings.warn(f"{re.sub(r'[.][0-9]+[.]', '.*.', message)}: {reason}", stacklevel=2)
    return dict(floats)


class _Rows:
    def __init__(self, sources: Sequence[Quantized]) -> None:
        self.sources = [source.parts[0] for source in sources]
        self.usages = [source.usage for source in sources]
        self.starts = [0, *itertools.accumulate(math.prod(source.shape[:-1]) for source in self.sources)]

    def numbers(self, place: int) -> Tensor:
        rows = torch.arange(self.starts[place], self.starts[place + 1]).view(self.sources[place].shape[:-1])
        return rows.unsqueeze(-1) * _STRIDE + torch.arange(_COLUMNS)

    def weight_for(self, numbers: Tensor) -> Quantized | None:
        if numbers.dtype != torch.int64 or numbers.dim() not in (2, 3) or not numbers.numel():
            return None
        transposed = not _is_intact(numbers)
        numbers = numbers.mT if transposed else numbers
        rows = numbers[..., 0] // _STRIDE
        if not _is_intact(numbers) or rows.min() < 0 or rows.max() >= self.starts[-1]:
            return None
        places = torch.bucketize(torch.atleast_2d(rows)[0].contiguous(), torch.tensor(self.starts), right=True)
        runs = rows.split(places.unique_consecutive(return_counts=True)[1].tolist(), dim=-1)
        parts = [part for run in runs if (part := self._part(run))]
        usage = _common_usage(self.usages)
        if len(parts) < len(runs) or usage is None or len({part.shape[-1] for part in parts}) > 1:
            return None
        return Quantized(tuple(parts), usage, transposed)

    def _part(self, rows: Tensor) -> QuantizedTensor | None:
        """Rows of one source, or a stack of matrices that each come from one."""
        place = bisect_right(self.starts, int(rows.flatten()[0])) - 1
        source, own = self.sources[place], rows - self.starts[place]
        if own.shape == source.shape[:-1] and torch.equal(own.flatten(), torch.arange(own.numel())):
            return source
        if rows.dim() == 2:
            return _stacked([self._part(each) for each in rows])
        if len(source.shape) == 3:
            expert = int(own[0]) // source.shape[1]
            own = own - expert * source.shape[1]
            source = source.format.bind({name: each[expert] for name, each in source.fields.items()}, source.shape[1:])
        return _taken(source, own) if len(source.shape) == 2 and 0 <= own.min() <= own.max() < source.shape[0] else None


def _is_intact(numbers: Tensor) -> bool:
    first = numbers[..., :1] // _STRIDE * _STRIDE
    return numbers.shape[-1] == _COLUMNS and torch.equal(numbers, first + torch.arange(_COLUMNS))


def _common_usage(usages: Sequence[Usage]) -> Usage | None:
    """Layers that become one share the largest of their static scales, which clips none of their inputs more."""
    if len({(usage.activations, usage.input_scale is None) for usage in usages}) > 1:
        return None
    return max(usages, key=lambda usage: usage.input_scale or 0)


def _stacked(matrices: Sequence[QuantizedTensor | None]) -> QuantizedTensor | None:
    whole = [each for each in matrices if each]
    if len(whole) < len(matrices) or len({(each.format, each.shape) for each in whole}) > 1:
        return None
    fields = {name: torch.stack([each.fields[name] for each in whole]) for name in whole[0].fields}
    return whole[0].format.bind(fields, (len(whole), *whole[0].shape))


def _taken(w: QuantizedTensor, rows: Tensor) -> QuantizedTensor | None:
    count, first = len(rows), int(rows[0])
    if (axes := _row_axes(w.format._ir)) is not None:
        fields = {
            name: _selected(field, axes[name], rows) if name in axes else field for name, field in w.fields.items()
        }
        return replace(w, fields=fields, shape=(count, w.shape[1]))
    if first % count or w.shape[0] % count or not torch.equal(rows, torch.arange(first, first + count)):
        return None
    try:
        return split(w, w.shape[0] // count, 0)[first // count]
    except Error:
        return None


def _selected(field: Tensor, axis: int, rows: Tensor) -> Tensor:
    """As bytes, because torch cannot index every narrow dtype."""
    return field.unsqueeze(-1).view(torch.uint8).index_select(axis, rows).view(field.dtype).squeeze(-1)


def _row_axes(format: Format) -> dict[str, int] | None:
    """The axis of each stored tensor that has an entry for each row, or None if a row's codes lie in any other way."""
    if len(format.indices) != 2:
        return None
    row, axes, others = Index(format.indices[0]), {}, [format.decode]
    for path in format.paths.values():
        top = path.members[0]
        packed = top.along if isinstance(top, Field) and top.type.bits != top.word.bits else None
        axis = next((axis for axis, each in enumerate(top.subscripts) if each == row and axis != packed), None)
        others += [each for place, each in enumerate(path.subscripts) if place != axis]
        others += filter(None, [path.field.bound])
        if axis is not None:
            axes[top.name] = axis
    return None if {row, format.sizes[0]} & set(walk(*others)) else axes
