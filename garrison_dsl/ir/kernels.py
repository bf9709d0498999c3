"""Kernels, as the `resolve` pass leaves them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache

from garrison_dsl.errors import Span
from garrison_dsl.ir.expr import Expr, Size, constant, walk
from garrison_dsl.ir.formats import Format

PIN_SETTINGS = ("block_m", "block_n", "block_k", "stages", "threads", "split_k")
PIN_TARGETS = ("sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "metal", "cuda")


@dataclass(frozen=True)
class Tensor:
    """An argument, a `let` tensor or the output. Axes before the format's own lead every field's shape."""

    name: str
    format: Format
    shape: tuple[Expr, ...]  # each is a * Size + b
    span: Span | None = field(default=None, compare=False)

    @property
    def leading(self) -> int:
        return len(self.shape) - len(self.format.indices)


@dataclass(frozen=True)
class Definition:
    """`tensor[indices] = value`, encoded or rounded to the tensor's format."""

    tensor: Tensor
    indices: tuple[str, ...]
    value: Expr


@dataclass(frozen=True)
class Pin:
    target: str
    setting: str
    value: int
    span: Span | None = field(default=None, compare=False)  # of the value


@dataclass(frozen=True)
class Kernel:
    name: str
    arguments: tuple[Tensor, ...]
    lets: tuple[Definition, ...]  # the `let` tensors, in order; `let` expressions are expanded
    output: Definition
    sizes: tuple[str, ...]  # in order of first appearance
    static_sizes: tuple[str, ...]
    pins: tuple[Pin, ...] = ()
    span: Span | None = field(default=None, compare=False)

    @property
    def tensors(self) -> dict[str, Tensor]:
        defined = (definition.tensor for definition in (*self.lets, self.output))
        return {tensor.name: tensor for tensor in (*self.arguments, *defined)}


@lru_cache(maxsize=1024)
def linear_size(size: Expr) -> tuple[str | None, int, int]:
    """`a * D + b` as (D, a, b)."""
    name = next((node.name for node in walk(size) if isinstance(node, Size)), None)
    if name is None:
        return None, 0, constant(size)
    offset = constant(size, {name: 0})
    factor = constant(size, {name: 1}) - offset
    return name if factor else None, factor, offset
