"""A generated TileLang program, with all that is needed to build and launch it."""

from __future__ import annotations

from dataclasses import dataclass

from garrison_dsl.ir.expr import Expr


@dataclass(frozen=True)
class Parameter:
    name: str  # in the program
    key: str  # in a call's table of values: "x", "w.q", a size, or a name that starts with "$"
    dtype: str  # "tensor", "int32", "int64" or "float32"


@dataclass(frozen=True)
class TensorMap:
    """How the copy engine reads a matrix: boxes of 128 swizzled bytes by `box_rows`, with zeros outside."""

    tensor: str  # a parameter's name, as are `rows` and `box_rows`
    rows: str
    columns: int
    element_bytes: int
    row_bytes: int
    box_rows: str


@dataclass(frozen=True)
class Program:
    """A launch takes the parameters in order, then the number of blocks. Sizes in expressions go by their keys."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    blocks: Expr
    threads: int
    tensor_map: TensorMap | None = None
    fuses_multiply_add: bool = True
    derived: tuple[tuple[str, Expr], ...] = ()  # parameters that the host computes, in order, from sizes
    prelude: str = ""


@dataclass(frozen=True)
class Scratch:
    """Memory that lives for one call."""

    key: str
    bytes: Expr
    zeroed: bool = False


@dataclass(frozen=True)
class DeviceSource:
    """What TileLang makes of a program. It drops unused parameters and sorts the rest by name."""

    text: str
    entry: str
    arguments: tuple[str, ...]  # a tensor map goes by its tensor's name and "_desc"
    shared_bytes: int
