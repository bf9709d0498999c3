"""From codes to values and back. Codes of up to 8 bits are held in uint8, wider ones in signed integers."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from garrison_dsl.ir.types import ElementType, FloatType, IntType, TableType, all_values


def torch_dtype(word: ElementType) -> torch.dtype:
    return getattr(torch, str(word))


def code_dtype(bits: int) -> torch.dtype:
    return {16: torch.int16, 32: torch.int32, 64: torch.int64}.get(bits, torch.uint8)


def low_bits(integers: Tensor, bits: int) -> Tensor:
    """The codes in the low bits of int64 values."""
    return (integers & (1 << bits) - 1 if bits < 8 else integers).to(code_dtype(bits))


def values_of(codes: Tensor, element: ElementType, real: torch.dtype) -> Tensor:
    """What each code means: int64 for an integer type, else `real`."""
    if isinstance(element, IntType):
        integers = codes.long()
        if element.bits > 8:
            return integers if element.signed else integers & element.largest
        return (integers ^ -element.lowest) + element.lowest if element.signed else integers
    if element.bits > 8:
        return codes.view(torch_dtype(element)).to(real)
    return _value_table(element, real, codes.device).take(codes.long())


def round_to_codes(values: Tensor, element: ElementType) -> Tensor:
    """The nearest codes, by the language's rules. `values` are int64, float32 or float64.

    A NaN becomes the type's NaN with the sign clear and every other bit set, or the one NaN of an `fnuz` type.
    """
    if isinstance(element, IntType):
        return low_bits(_round_to_integers(values, element), element.bits)
    values = values if values.is_floating_point() else values.double()
    if isinstance(element, TableType):
        return _nearest(values.nan_to_num(0.0), element)
    is_nan = values.isnan()
    nan_code = _nan_code(element)
    values = values.masked_fill(is_nan, 0.0)
    if element.bits > 8:
        codes = _round_wide(values, element)
    elif element.signed:
        codes = _nearest(values.abs(), element)
        negative = values.signbit() & (codes != 0) if element.special == "fnuz" else values.signbit()
        codes = codes | negative.to(torch.uint8) << element.bits - 1
    else:
        codes = _nearest(values, element)
    return codes if nan_code is None else codes.masked_fill(is_nan, nan_code)


def binary_exponent(values: Tensor) -> Tensor:
    """floor(log2 |x|) as int64, read from the bits of a float64: -1023 for 0, and 1024 if not finite."""
    return (values.double().view(torch.int64) >> 52 & 0x7FF) - 1023


def power_of_two(exponents: Tensor) -> Tensor:
    """Exactly 2^e as float64, for integers within -1022..1023."""
    return (exponents.long() + 1023 << 52).view(torch.float64)


def spacing(values: Tensor, element: FloatType) -> Tensor:
    """The distance between neighbouring values of a signed float type, around each of `values`."""
    return power_of_two(binary_exponent(values).clamp(1 - element.bias, 1023) - element.man)


def _round_to_integers(values: Tensor, element: IntType) -> Tensor:
    if not values.is_floating_point():
        return values.clamp(element.lowest, element.largest)
    whole = (values.double() if element.bits > 16 else values).nan_to_num(0.0).round()
    # The largest int64 is not a float, so the top of the range is set apart.
    at_top = whole >= float(element.largest)
    return whole.masked_fill(at_top, 0.0).clamp(min=float(element.lowest)).long().masked_fill(at_top, element.largest)


def _round_wide(values: Tensor, element: FloatType) -> Tensor:
    values = values.clamp(element.lowest, element.largest)
    if values.dtype == torch.float64:
        # torch narrows a float64 through float32, which would round twice.
        step = spacing(values, element)
        values = (values / step).round() * step
    return values.to(torch_dtype(element)).view(code_dtype(element.bits))


def _nan_code(element: FloatType) -> int | None:
    all_ones = (1 << element.exp + element.man) - 1
    return next((code for code in (all_ones, all_ones + 1) if math.isnan(element.value(code))), None)


def _nearest(values: Tensor, element: FloatType | TableType) -> Tensor:
    limits, codes = _rounding_table(element, values.dtype, values.device)
    return codes.take(torch.bucketize(values.contiguous(), limits))


@lru_cache(maxsize=256)
def _rounding_table(element: FloatType | TableType, real: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The codes in order of value (magnitudes only, for a float), and the largest `real` that rounds to each."""
    count = element.largest_code + 1 if isinstance(element, FloatType) else len(element.entries)
    lowest_code = {element.value(code): code for code in reversed(range(count))}
    ordered = sorted(lowest_code.items())
    middles = [(Fraction(below) + Fraction(above)) / 2 for (below, _), (above, _) in pairwise(ordered)]
    limits = torch.tensor([float(middle) for middle in middles], dtype=torch.float64).to(real)
    too_high = []
    for limit, middle, ((_, below), (_, above)) in zip(limits.tolist(), middles, pairwise(ordered)):
        tie_goes_up = above % 2 == 0 if isinstance(element, FloatType) else above < below
        too_high.append(limit > middle or (limit == middle and tie_goes_up))
    stepped_down = limits.nextafter(torch.full_like(limits, -math.inf))
    limits = torch.where(torch.tensor(too_high, dtype=torch.bool), stepped_down, limits)
    return limits.to(device), torch.tensor([code for _, code in ordered], dtype=torch.uint8, device=device)


@lru_cache(maxsize=256)
def _value_table(element: ElementType, real: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(all_values(element), dtype=torch.float64).to(real).to(device)
