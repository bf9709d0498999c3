"""How far rounding may move a matrix product: at worst, typically, or not at all. docs/accuracy.md has the model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from garrison_dsl.ir.precision import FLOAT32_BITS, Precision
from garrison_dsl.tensors.codes import binary_exponent, power_of_two

_OWN_ERROR = 2.0**-45  # of the reference's float64 sums, relative to sum |a * b|
_EXACT_RANGE = 128  # in units: every whole number up to twice this is a bfloat16
_PROMOTION_RUN = 128  # the most products that a short accumulator adds
_POWER_ITERATIONS = 4


@dataclass(frozen=True)
class Operand:
    """A matrix with the summed index last. `slack` is an absolute error that `magnitude` does not explain."""

    value: Tensor
    magnitude: Tensor
    slack: Tensor | None
    may_be_exact: bool  # whether its expression only multiplies, adds and scales by powers of two

    def __getitem__(self, rows: Tensor | slice) -> Operand:
        slack = None if self.slack is None else self.slack[rows]
        return Operand(self.value[rows], self.magnitude[rows], slack, self.may_be_exact)

    @cached_property
    def units(self) -> tuple[Tensor, Tensor]:
        """For each row, a power of two and its largest magnitude in that unit: infinity unless all are whole."""
        largest = self.magnitude.amax(1, keepdim=True)
        finest = power_of_two(binary_exponent(largest).clamp(-900, 900)) / _EXACT_RANGE
        counts = torch.cat([self.value.abs(), self.magnitude], 1) / finest
        is_whole = (counts == counts.round()).all(1, keepdim=True) & self.may_be_exact
        integers = counts.nan_to_num(0.0, posinf=0.0).int()
        lowest_bit = (integers & -integers).masked_fill(integers == 0, 2 * _EXACT_RANGE).amin(1, keepdim=True)
        unit = (finest * lowest_bit).masked_fill(largest == 0, 1.0)
        return unit, (largest / unit).where(is_whole, math.inf)

    @cached_property
    def likeness(self) -> float:
        """The share of the rows that their first principal component explains: 1 if they are all alike.

        Like rows have like errors, so together they count as fewer samples.
        """
        rows = torch.nn.functional.normalize(self.value.nan_to_num(0.0, 0.0, 0.0), dim=1, eps=2.0**-1000)
        generator = torch.Generator(rows.device).manual_seed(0)
        weights = torch.rand(len(rows), dtype=rows.dtype, device=rows.device, generator=generator)
        for _ in range(_POWER_ITERATIONS):
            weights = rows @ (torch.nn.functional.normalize(weights, dim=0) @ rows)
        return float(weights.norm()) / len(rows)


@dataclass(frozen=True)
class Errors:
    """The errors of each element of a product. A `bias` comes from errors of one sign, so it does not average out."""

    worst: Tensor
    deviation: Tensor
    bias: Tensor

    def radius(self, deviations: float) -> Tensor:
        return torch.minimum(self.worst, self.bias + deviations * self.deviation)

    def map(self, function: Callable[[Tensor], Tensor]) -> Errors:
        return Errors(function(self.worst), function(self.deviation), function(self.bias))


def product_errors(a: Operand, b: Operand, product: Tensor, precision: Precision) -> Errors:
    """`product` is the real value of `a @ b.T`."""
    magnitude = a.magnitude @ b.magnitude.T
    worst = (precision.relative + _OWN_ERROR) * magnitude
    worst += precision.underflow * (a.magnitude.sum(1)[:, None] + b.magnitude.sum(1))
    deviation = (precision.typical + _OWN_ERROR) * _spread(a, b, product)
    deviation += precision.underflow * (a.magnitude.norm(dim=1)[:, None] + b.magnitude.norm(dim=1))
    is_exact = _is_exact(a, b, magnitude, precision)
    worst, deviation = worst.masked_fill(is_exact, 0.0), deviation.masked_fill(is_exact, 0.0)

    growth = 1 + precision.relative
    if a.slack is not None:
        other = b.magnitude if b.slack is None else b.magnitude + b.slack
        worst += growth * a.slack @ other.T
        deviation += (a.slack.square() @ other.square().T).sqrt() + a.slack.sum(1)[:, None] * b.value.mean(1).abs()
    if b.slack is not None:
        worst += growth * a.magnitude @ b.slack.T
        deviation += (a.magnitude.square() @ b.slack.square().T).sqrt()
        deviation += a.value.mean(1).abs()[:, None] * b.slack.sum(1)
    errors = Errors(worst, deviation, worst * _agreement(a, b, product, magnitude).square())
    return errors.map(lambda each: each.nan_to_num(math.inf, posinf=math.inf))


def _spread(a: Operand, b: Operand, product: Tensor) -> Tensor:
    """The standard deviation of the sum's error, if each product has a relative error of deviation 1."""
    norm = (a.magnitude.square() @ b.magnitude.square().T).sqrt()
    # Equal values round alike. So where the products of a row or a column add up faster than noise, errors do too.
    gain = (product / norm).square().nan_to_num(0.0, posinf=0.0)
    gain = gain.maximum(gain.mean(0)).maximum(gain.mean(1, keepdim=True)).clamp(min=1)
    # A table's rounded entries have a mean error, which the other operand's mean multiplies K times.
    means = a.value.sum(1).abs()[:, None] * b.value.abs().mean(1)
    means += a.value.abs().mean(1)[:, None] * b.value.sum(1).abs()
    return torch.hypot(norm * gain.sqrt(), means / 2)


def _agreement(a: Operand, b: Operand, product: Tensor, magnitude: Tensor) -> Tensor:
    """From 0, where the products cancel in number and in size, to 1, where they all have one sign."""
    signs_a, signs_b = a.value.sign().float(), b.value.sign().float()
    most = torch.minimum(signs_a.abs().sum(1)[:, None], signs_b.abs().sum(1))
    by_number, by_size = (signs_a @ signs_b.T).abs() / most, product.abs() / magnitude
    return torch.maximum(by_number.double(), by_size).nan_to_num(0.0).clamp(max=1)


def _is_exact(a: Operand, b: Operand, magnitude: Tensor, precision: Precision) -> Tensor:
    """Nothing rounds where both operands and every partial sum, in any order, are small whole numbers of a unit."""
    unit_a, range_a = a.units
    if not (range_a <= _EXACT_RANGE).any():
        return torch.zeros_like(magnitude, dtype=torch.bool)
    unit_b, range_b = (each.T for each in b.units)
    unit = unit_a * unit_b
    exact = (range_a <= _EXACT_RANGE) & (range_b <= _EXACT_RANGE) & (magnitude <= unit * 2.0**FLOAT32_BITS)
    exact &= (torch.minimum(unit_a, unit_b) >= precision.underflow) & (unit >= 2.0**-100)
    return exact & (_PROMOTION_RUN * range_a * range_b <= 2.0**precision.accumulator_bits)
