"""A digest of a plan's value that is the same in every process, so that it can be a cache key."""

from __future__ import annotations

import dataclasses
import hashlib
from functools import lru_cache

from garrison_dsl.ir.expr import Expr, walk


def digest(value: object) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:32]


def _canonical(value: object) -> str:
    """A value that has no canonical form is refused, since two different kernels must never share a key."""
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, tuple):
        return f"({','.join(map(_canonical, value))})"
    if isinstance(value, Expr):
        return _of_expression(value)
    if dataclasses.is_dataclass(value):
        return _fields(value)
    raise TypeError(f"a {type(value).__name__} has no canonical form")


def _fields(value: object) -> str:
    assert dataclasses.is_dataclass(value)
    compared = (getattr(value, field.name) for field in dataclasses.fields(value) if field.compare)
    return type(value).__name__ + _canonical(tuple(compared))


@lru_cache(maxsize=1 << 12)
def _of_expression(root: Expr) -> str:
    """Each distinct node is listed once, because writing out shared subtrees could take exponential time."""
    numbers: dict[Expr, int] = {}

    def part(value: object) -> str:
        if isinstance(value, tuple):
            return f"({','.join(map(part, value))})"
        return f"#{numbers[value]}" if isinstance(value, Expr) and value in numbers else _canonical(value)

    lines = []
    for node in walk(root):
        assert dataclasses.is_dataclass(node)
        lines.append(type(node).__name__ + part(tuple(getattr(node, each.name) for each in dataclasses.fields(node))))
        numbers[node] = len(numbers)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
