"""Binds another library's tensors to formats of the standard library."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.spec import loads
from garrison_dsl.tensors import Format, QuantizedTensor
from garrison_dsl.tensors.binding import describe

_ELEMENTS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_SCALES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float8_e5m2)


def bind(format: str, shape: Sequence[int], **fields: Tensor) -> QuantizedTensor:
    """`format` is named without its `std.`, as in "mx.mxfp4"."""
    return _library_format(format).bind(fields, shape)


def bind_scaled(
    codes: Tensor, scales: Tensor, block: tuple[int, int] | None = None, *, divide: bool = False
) -> QuantizedTensor:
    """One-byte elements with a scale for each block; with no block, for each row or for the whole tensor."""
    if codes.dtype not in _ELEMENTS:
        fix = f"use weights of dtype {', '.join(map(type_name, _ELEMENTS))}"
        raise error(f"elements stored as {describe(codes)} are not supported", fix)
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)  # writers store these exponents as plain bytes
    element, scale = type_name(codes.dtype), f"scale = {scale_type(scales)}"
    suffix = "_inv" if divide else ""
    if block:
        format = f"per_block{suffix}({element}, rows = {block[0]}, cols = {block[1]}, {scale})"
    elif scales.numel() == 1 and scales.shape != (*codes.shape[:-1], 1):
        format, scales = f"per_tensor{suffix}({element}, {scale})", scales.reshape(()).expand(codes.shape[:-2])
    else:
        format = f"per_row{suffix}({element}, {scale})"
    return bind(f"scaled.{format}", codes.shape, q=codes, s=scales)


def scale_type(scales: Tensor) -> str:
    if scales.dtype not in _SCALES:
        fix = f"use a checkpoint whose scales are among {', '.join(map(type_name, _SCALES))}"
        raise error(f"scales stored as {describe(scales)} are not supported", fix)
    return type_name(scales.dtype)


def as_bytes(words: Tensor) -> Tensor:
    return torch.atleast_1d(words).view(torch.uint8)


def fp4_shape(packed: Tensor) -> tuple[int, ...]:
    return (*packed.shape[:-1], 2 * packed.shape[-1])


def exactly(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The same values in the dtype that a format has for them."""
    if scales.dtype != torch.float64:
        scale_type(scales)
    converted = scales.to(dtype)
    if scales.dtype != dtype and not torch.equal(converted.double(), scales.double()):
        message = f"the scales are {describe(scales)} with values that {type_name(dtype)} cannot hold"
        raise error(message, f"use a checkpoint whose scales are {type_name(dtype)}")
    return converted


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@lru_cache(maxsize=256)
def _library_format(text: str) -> Format:
    return loads("").format(f"std.{text}")
