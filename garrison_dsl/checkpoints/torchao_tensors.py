"""TorchAO's tensor subclasses. They are read by their attributes, so TorchAO itself is never imported."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.checkpoints.binding import bind, bind_scaled, type_name
from garrison_dsl.errors import error
from garrison_dsl.tensors import QuantizedTensor

_FP6 = {"fp6_e2m3": "float6_e2m3fn", "fp6_e3m2": "float6_e3m2fn"}


def _float8(tensor: Any) -> QuantizedTensor:
    codes, scales = tensor.qdata, tensor.scale
    if scales.numel() == 1 or scales.shape == (*codes.shape[:-1], 1):
        return bind_scaled(codes, scales)
    rows, columns = tensor.block_size[-2:]
    return bind_scaled(codes, scales, (rows, columns))


def _nf4(tensor: Any) -> QuantizedTensor:
    # No format quantizes block scales as TorchAO does, so they are expanded, which loses nothing.
    absmax = tensor.dequantize_scalers(tensor.quantized_scalers, tensor.quantization_factor, tensor.scaler_block_size)
    return bind(f"bnb.bnb4(nf4, {tensor.block_size})", tensor.shape, q=tensor.quantized_data, absmax=absmax.float())


def _mx(tensor: Any) -> QuantizedTensor:
    if tensor.elem_dtype in _FP6:
        format, element = "mx_bytes", _FP6[tensor.elem_dtype]
    else:
        format, element = "mx", type_name(tensor.elem_dtype).removesuffix("_x2")
    scales, swizzled = _block_scales(tensor, may_stay_swizzled=format == "mx")
    format = "mx_swizzled" if swizzled else format
    return bind(f"mx.{format}({element}, {tensor.block_size})", tensor.shape, q=tensor.qdata, s=scales)


def _nvfp4(tensor: Any) -> QuantizedTensor:
    scales, swizzled = _block_scales(tensor, may_stay_swizzled=True)
    overall = torch.ones((), device=scales.device) if tensor.per_tensor_scale is None else tensor.per_tensor_scale
    overall = (overall[..., 0, 0] if overall.dim() else overall).float().expand(tensor.shape[:-2])
    return bind("mx.nvfp4_swizzled" if swizzled else "mx.nvfp4", tensor.shape, q=tensor.qdata, s=scales, g=overall)


def _block_scales(tensor: Any, may_stay_swizzled: bool) -> tuple[Tensor, bool]:
    """The scales, and whether they are in tiles of 128 rows by 4 blocks."""
    if tensor.dim() < 2 or tensor.qdata.stride(-2) < tensor.qdata.stride(-1):
        message = f"the blocks of this {type(tensor).__name__} do not lie along the rows of a matrix"
        raise error(message, "give the tensor as it was quantized, such as weight in place of weight.t()")
    if not tensor.is_swizzled_scales:
        return tensor.scale, False
    scales, blocks = tensor.scale.flatten(), tensor.shape[-1] // tensor.block_size
    if may_stay_swizzled and (tensor.dim() == 2 or tensor.shape[-2] % 128 == 0):
        return scales, True
    # TorchAO's tiles run on from one matrix into the next, and a format's cannot.
    across = math.ceil(blocks / 4)
    rows = scales.view(torch.uint8).view(-1, across, 32, 4, 4).transpose(1, 3).reshape(-1, 4 * across)
    return rows[: math.prod(tensor.shape[:-1]), :blocks], False


READERS: dict[str, Callable[[Any], QuantizedTensor]] = {
    "Float8Tensor": _float8,
    "NF4Tensor": _nf4,
    "MXTensor": _mx,
    "NVFP4Tensor": _nvfp4,
}
