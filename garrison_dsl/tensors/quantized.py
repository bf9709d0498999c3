"""Formats and quantized tensors, as users hold them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.ir import formats
from garrison_dsl.tensors.binding import bind_fields, checked_shape, describe, is_dense
from garrison_dsl.tensors.chunks import working_device
from garrison_dsl.tensors.encoding import encode
from garrison_dsl.tensors.slots import Slots


@dataclass(frozen=True, repr=False)
class Format:
    """A format with its parameters filled in. Formats of the same structure are equal, whatever their names."""

    _ir: formats.Format

    @property
    def name(self) -> str:
        return self._ir.name

    def bind(self, fields: Mapping[str, Tensor], shape: Sequence[int], *, name: str = "") -> QuantizedTensor:
        """Wrap tensors as a checkpoint stores them, copying only strided ones. Messages call a field `name.field`."""
        shape = checked_shape(self._ir, shape)
        return QuantizedTensor(self, bind_fields(self._ir, fields, shape, name), shape)

    def quantize(self, tensor: Tensor) -> QuantizedTensor:
        """Encode a float tensor on its own device. Axes before the format's own are quantized independently."""
        if not is_dense(tensor) or not tensor.is_floating_point() or tensor.dtype == torch.float4_e2m1fn_x2:
            fix = "give a dense float32, float16 or bfloat16 tensor; for one that is already quantized, use bind"
            raise error(f"cannot quantize {describe(tensor)}", fix)
        if tensor.is_meta:
            raise error("a tensor on the meta device has no values to quantize", "load its values first")
        shape = checked_shape(self._ir, tensor.shape)
        return QuantizedTensor(self, encode(self._ir, tensor), shape)

    def __repr__(self) -> str:
        return f"Format({self.name})"


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """Made by `Format.bind` or `Format.quantize`. Each field is dense, in its stored shape and word dtype."""

    format: Format
    fields: dict[str, Tensor]
    shape: tuple[int, ...]

    @property
    def device(self) -> torch.device:
        return next(iter(self.fields.values())).device

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values())

    def dequantize(self) -> Tensor:
        """Every element's value, in float32."""
        slots = Slots.unpacked(self.format._ir, self.shape, self.fields, working_device(self.device))
        return slots.decoded(torch.float32).to(self.device)

    def to(self, device: torch.device | str | int) -> QuantizedTensor:
        if isinstance(device, torch.dtype):
            raise error("a quantized tensor's dtypes are fixed by its format", f"use .dequantize().to({device})")
        return replace(self, fields={name: field.to(device) for name, field in self.fields.items()})

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {describe(field)}" for name, field in self.fields.items())
        return f"QuantizedTensor({self.format.name}{list(self.shape)} on {self.device}; {fields})"
