"""Evaluates a sum, and its error bound, as matrix products in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from garrison_dsl.ir.expr import Expr, Index, Op, Read, Real, Sum, chain, constant, rewrite, walk
from garrison_dsl.ir.precision import Precision
from garrison_dsl.reference.magnitudes import MagnitudeArithmetic, magnitude_covers
from garrison_dsl.reference.reads import Call, IntervalReads, Reads
from garrison_dsl.tensors.arguments import shape_at
from garrison_dsl.tensors.chunks import chunks, coordinates, whole

_BLOCK_ELEMENTS = 1 << 25
_OWN_ERROR = 2.0**-45  # of the reference's float64 sums, relative to sum |a * b|

Factor = tuple[str, Expr]  # "*" or "/", and the operand


@dataclass(frozen=True)
class _Side:
    """One operand, with the summed index last. `slack` is an absolute error that `magnitude` does not explain."""

    value: Tensor
    magnitude: Tensor | None
    slack: Tensor | None

    def __getitem__(self, rows: Tensor | slice) -> _Side:
        magnitude, slack = (None if matrix is None else matrix[rows] for matrix in (self.magnitude, self.slack))
        return _Side(self.value[rows], magnitude, slack)


def hoist_constant_factors(root: Expr) -> Expr:
    """Afterwards every factor inside a sum uses the summed index."""

    def hoist(node: Expr) -> Expr:
        if not isinstance(node, Sum):
            return node
        factors = list(_factors(node.body))
        inner = _product([factor for factor in factors if node.index in factor[1].indices])
        outer = [factor for factor in factors if node.index not in factor[1].indices]
        return _product([("*", Sum(node.index, node.size, inner)), *outer])

    return rewrite(root, hoist)


def operands_of(node: Sum, column: str) -> tuple[Expr, Expr]:
    """A and B: the product of the factors that do not use the output's last index, and of those that do."""
    factors = list(_factors(node.body))
    left = _product([factor for factor in factors if column not in factor[1].indices])
    return left, _product([factor for factor in factors if column in factor[1].indices])


def evaluate_sum(call: Call, node: Sum, precision: Precision | None) -> tuple[Tensor, Tensor | None]:
    """The sum in the output's shape and, given a precision, how far it may be off. Its factors must be hoisted."""
    output = call.kernel.output
    shape, (*outer, column) = shape_at(output.tensor, call.sizes), output.indices
    row_shape = [size if name in node.indices else 1 for name, size in zip(outer, shape)]
    grids = coordinates(whole(row_shape), call.device)
    rows: dict[Expr, Tensor] = {Index(name): grid.expand(row_shape).flatten() for name, grid in zip(outer, grids)}
    left, right = operands_of(node, column)

    count, bounded = math.prod(row_shape), precision is not None
    value = torch.zeros(count, shape[-1], dtype=torch.float64, device=call.device)
    radius = torch.zeros_like(value) if bounded else None
    if value.numel():
        a = _side(call, node, left, rows, count, bounded)
        width = max(_BLOCK_ELEMENTS // max(a.value.shape[1], 1), 1)
        for members, example in _row_groups(call, right, rows, count):
            group = a[members]
            for start in range(0, shape[-1], width):
                columns = torch.arange(start, min(start + width, shape[-1]), device=call.device)
                b = _side(call, node, right, {**example, Index(column): columns}, len(columns), bounded)
                value[members, start : start + width] = group.value @ b.value.T
                if radius is not None and precision is not None:
                    radius[members, start : start + width] = _radius(group, b, precision)

    def spread(matrix: Tensor) -> Tensor:
        return matrix.reshape(*row_shape, shape[-1]).expand(shape)

    return spread(value), None if radius is None else spread(radius)


def _factors(expr: Expr, operation: str = "*") -> Iterator[Factor]:
    match expr:
        case Op("*" | "/" as name, (left, right)):
            yield from _factors(left, operation)
            yield from _factors(right, "*" if name == operation else "/")
        case Op("neg", (operand,)):
            yield "*", Real(-1.0)
            yield from _factors(operand, operation)
        case _:
            yield operation, expr


def _product(factors: Sequence[Factor]) -> Expr:
    """In reals, because a product of integers need not fit int64."""
    reals = [
        (operation, Op("*", (Real(1.0), each)) if each.integer and len(factors) > 1 else each)
        for operation, each in factors
    ]
    above, below = ([each for operation, each in reals if operation == wanted] for wanted in "*/")
    product = chain("*", above or [Real(1.0)])
    return Op("/", (product, chain("*", below))) if below else product


def _row_groups(
    call: Call, right: Expr, rows: Mapping[Expr, Tensor], count: int
) -> Iterator[tuple[Tensor | slice, dict[Expr, Tensor]]]:
    """The sets of rows that meet the same matrix, each with the indices of one of its rows."""
    outer = {index.name for index in rows if isinstance(index, Index)}

    def is_key(node: Expr) -> bool:
        return node.integer and bool(node.indices) and node.indices <= outer

    # Only the largest such expressions tell matrices apart: segment(offsets, m), and not the m inside it.
    keys, pending, seen = [], [right], {right}
    while pending:
        node = pending.pop()
        if is_key(node):
            keys.append(node)
        else:
            pending += [child for child in node.children if child not in seen]
            seen.update(node.children)
    if not keys:
        yield slice(None), {}
        return
    evaluate = Reads(call, rows, call.plain)
    table = torch.stack([evaluate(key).expand(count) for key in keys], dim=1)
    _, group_of_row, group_sizes = table.unique(dim=0, return_inverse=True, return_counts=True)
    for members in group_of_row.argsort(stable=True).split(group_sizes.tolist()):
        yield members, {index: positions[members[:1]].reshape(()) for index, positions in rows.items()}


def _side(call: Call, node: Sum, expr: Expr, rows: Mapping[Expr, Tensor], count: int, bounded: bool) -> _Side:
    """`rows` gives each index one position per row, or a single position."""
    shape = (count, constant(node.size, call.sizes))
    value = torch.empty(shape, dtype=torch.float64, device=call.device)
    magnitude = torch.empty_like(value) if bounded else None
    slack = torch.empty_like(value) if bounded and _needs_intervals(call, expr) else None
    for chunk in chunks(shape, call.device):
        positions = {index: each[chunk[0], None] if each.dim() else each for index, each in rows.items()}
        positions[Index(node.index)] = coordinates(chunk, call.device)[1]
        number = Reads(call, positions, MagnitudeArithmetic(call.plain))(expr)
        value[chunk] = number.value
        if magnitude is not None:
            magnitude[chunk] = number.magnitude
        if slack is not None:
            slack[chunk] = IntervalReads(call, positions)(expr).radius
    return _Side(value, magnitude, slack)


def _needs_intervals(call: Call, expr: Expr) -> bool:
    tensors = {node.tensor for node in walk(expr) if isinstance(node, Read)}
    nodes = walk(expr, *(call.slots[name].format.decode for name in tensors))
    return bool(tensors & call.doubts.keys()) or not all(magnitude_covers(node) for node in nodes)


def _radius(a: _Side, b: _Side, precision: Precision) -> Tensor:
    assert a.magnitude is not None and b.magnitude is not None
    radius = (precision.relative + _OWN_ERROR) * (a.magnitude @ b.magnitude.T)
    radius += precision.underflow * (a.magnitude.sum(1)[:, None] + b.magnitude.sum(1))
    growth = 1 + precision.relative
    if a.slack is not None:
        radius += growth * a.slack @ (b.magnitude if b.slack is None else b.magnitude + b.slack).T
    if b.slack is not None:
        radius += growth * a.magnitude @ b.slack.T
    return radius.nan_to_num(math.inf, posinf=math.inf)
