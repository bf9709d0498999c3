"""Learns from vLLM's own loading code which rows and columns of a checkpoint belong where.

That code knows each architecture's names, fusions and shards, but only for float weights. So it is given stand-ins,
for the checkpoint's quantized weights and for the model's parameters. A stand-in holds no values. It follows the views
that are taken of it, and a copy from one to another is recorded.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import garrison_dsl as gq
from garrison_dsl.errors import error

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Source:
    """A quantized weight of the checkpoint, [N, K] or [E, N, K], and how its layer quantizes its input."""

    name: str
    w: gq.QuantizedTensor
    activations: gq.Format | None = None
    input_scale: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape


@dataclass(frozen=True)
class Piece:
    """Rows and columns of one matrix of a source, which go to `row` and onward in one matrix of a destination."""

    source: Source
    source_expert: int
    rows: range
    columns: range
    expert: int
    row: int


@dataclass(eq=False)
class Destination:
    """One worker's part of a layer's weight, [N, K] or [E, N, K], and what has been copied into it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    copies: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)  # a layout, and what goes there

    def record(self, layout: Tensor, values: Tensor) -> None:
        if layout.numel():
            self.copies[layout.storage_offset(), layout.shape, layout.stride()] = layout, values.expand(layout.shape)

    def check_filled(self) -> None:
        filled, size = sum(layout.numel() for layout, _ in self.copies.values()), math.prod(self.shape)
        if filled != size:
            message = f"the checkpoint gives {filled} of the {size} elements of '{self.name}'"
            raise error(message, "check that the download is whole, and that its config belongs to it")

    def floats(self) -> list[tuple[Tensor, Tensor]]:
        return [(layout, values) for layout, values in self.copies.values() if not isinstance(values, StandIn)]

    def values(self, device: torch.device) -> Tensor:
        """The whole weight, if only floats were copied into it."""
        whole = torch.empty(self.shape, dtype=self.dtype, device=device)
        for layout, values in self.floats():
            _viewed(whole, layout).copy_(values)
        return whole

    def pieces(self) -> Iterator[Piece]:
        for layout, values in self.copies.values():
            if isinstance(values, StandIn) and isinstance(values.owner, Source):
                yield from self._pieces(layout, values.owner, values.view_layout)

    def _pieces(self, target: Tensor, source: Source, taken: Tensor) -> Iterator[Piece]:
        if target.dim() > 2:
            for own_target, own_taken in zip(target, taken):
                yield from self._pieces(own_target, source, own_taken)
            return
        here, there = _rectangle(target, self.shape), _rectangle(taken, source.shape)
        if not here or not there or len(here[2]) != self.shape[-1]:
            message = f"vLLM rearranges '{source.name}' into '{self.name}' in a way that its codes cannot follow"
            raise error(message, "serve a checkpoint in which that layer is in floats")
        yield Piece(source, *there, expert=here[0], row=here[1].start)


class StandIn(Tensor):
    """A view of a source or a destination. `view_layout` is on the meta device, with the view's strides and offset."""

    owner: Source | Destination
    view_layout: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # pyrefly: ignore[bad-override]

    def __new__(cls, owner: Source | Destination, dtype: torch.dtype, layout: Tensor | None = None) -> Self:
        layout = torch.empty(owner.shape, device="meta") if layout is None else layout
        # It claims to be contiguous, so that `contiguous` and `reshape` ask for no copy.
        self = Tensor._make_wrapper_subclass(cls, layout.shape, dtype=dtype, device=torch.device("cpu"))
        self.owner, self.view_layout = owner, layout
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"StandIn('{self.owner.name}', {list(self.shape)})"

    @classmethod
    # pyrefly: ignore[bad-override]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func.decompose(*args, **kwargs)  # in inference mode, `narrow` and the like arrive whole
        if result is NotImplemented and args and isinstance(args[0], StandIn):
            result = args[0].followed(func, args[1:], kwargs)
        if result is not NotImplemented:
            return result
        args, kwargs = pytree.tree_map_only(StandIn, StandIn._dequantized, (args, kwargs))
        return func(*args, **kwargs)

    def followed(self, func: Any, args: Any, kwargs: Any) -> Any:
        owner = self.owner
        if func.is_view and func is not aten.view.dtype:
            try:
                views = func(self.view_layout, *args, **kwargs)
            except RuntimeError:  # strides cannot express it
                return NotImplemented
            return pytree.tree_map_only(Tensor, lambda view: StandIn(owner, self.dtype, view), views)
        if isinstance(owner, Source):
            dtype = kwargs.get("dtype") or self.dtype
            is_copy = func in (aten.clone.default, aten._to_copy.default) and dtype.is_floating_point
            return StandIn(owner, dtype, self.view_layout) if is_copy else NotImplemented
        if func is aten.copy_.default:
            owner.record(self.view_layout, args[0])
        elif func in (aten.fill_.Scalar, aten.zero_.default):
            owner.record(self.view_layout, torch.tensor(args[0] if args else 0, dtype=self.dtype, device="cpu"))
        else:
            return NotImplemented
        return self

    def _dequantized(self) -> Tensor:
        if isinstance(self.owner, Destination):
            message = f"vLLM's code for this model computes with '{self.owner.name}' while it loads"
            raise error(message, "serve this architecture with another method of quantization")
        name = re.sub(r"\.\d+\.", ".*.", self.owner.name)  # so that all layers share one warning
        warnings.warn(f"'{name}' is dequantized, since vLLM's code for this model needs it in floats", stacklevel=2)
        return _viewed(self.owner.w.dequantize(), self.view_layout).to(self.dtype).contiguous()


def _viewed(whole: Tensor, layout: Tensor) -> Tensor:
    return whole.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def _rectangle(layout: Tensor, shape: tuple[int, ...]) -> tuple[int, range, range] | None:
    """The matrix, the rows and the columns of a tensor of `shape` that a view covers, if it is that simple."""
    *_, height, width = shape
    if layout.dim() != 2 or any(
        n > 1 and own != step for n, own, step in zip(layout.shape, layout.stride(), (width, 1))
    ):
        return None
    expert, within = divmod(int(layout.storage_offset()), height * width)
    rows, columns = (range(start, start + count) for start, count in zip(divmod(within, width), layout.shape))
    return (expert, rows, columns) if rows.stop <= height and columns.stop <= width else None
