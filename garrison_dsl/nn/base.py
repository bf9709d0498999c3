"""What the quantized layers share: holding, moving, copying, saving and calling a weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from garrison_dsl.errors import error
from garrison_dsl.ir.expr import constant
from garrison_dsl.ir.storage import Storage
from garrison_dsl.nn import operators
from garrison_dsl.nn.kernels import FLOATS
from garrison_dsl.nn.weight import Weight
from garrison_dsl.spec import loads
from garrison_dsl.tensors import Format, QuantizedTensor
from garrison_dsl.tensors.binding import checked_shape, common_device, describe, is_dense
from garrison_dsl.tensors.codes import code_dtype, torch_dtype


class QuantizedLayer(torch.nn.Module):
    bias: torch.nn.Parameter | None

    def __init__(self, w: QuantizedTensor, bias: Tensor | None, activations: Format | str | None, axes: str) -> None:
        super().__init__()
        if not isinstance(w, QuantizedTensor):
            fix = "make one with Format.quantize or Format.bind, or use from_float"
            raise error(f"the weight must be a QuantizedTensor, not {describe(w)}", fix)
        if len(w.shape) != len(axes):
            message = f"the weight of a {type(self).__name__} is [{', '.join(axes)}], not {list(w.shape)}"
            raise error(message, "use QuantLinear for [N, K] and QuantExperts for [E, N, K]")
        self._streamed, self._fuses_bias = False, True
        self.activations = None if activations is None else _activation_format(activations)
        self.register_parameter("bias", None if bias is None else _as_bias(bias, w))
        self._hold(w, w.device)

    @property
    def weight(self) -> QuantizedTensor:
        """In its format's stored layout. A layer on a CUDA device keeps this in host memory."""
        return self._weight.stored

    def extra_repr(self) -> str:
        activations = f", activations={self.activations.name}" if self.activations else ""
        return f"{self.weight.format.name}{list(self.weight.shape)}, bias={self.bias is not None}{activations}"

    def _hold(self, stored: QuantizedTensor, device: torch.device) -> None:
        self.out_features, self.in_features = stored.shape[-2:]
        self._weight = Weight(stored, device, self.activations._ir if self.activations else None, self._streamed)
        self._handle = operators.handle_for(self._weight)

    def _checked_input(self, x: Tensor) -> Tensor:
        if not is_dense(x) or x.dtype not in FLOATS or not x.dim() or x.shape[-1] != self.in_features:
            fix = f"give a dense bfloat16, float16 or float32 tensor of shape [..., {self.in_features}]"
            raise error(f"the input of this {type(self).__name__} cannot be {describe(x)}", fix)
        device = x.device
        if device != self._handle.device:
            message = f"the layer is on {self._handle.device}, but its input is on {device}"
            raise error(message, "move them to one device with .to()")
        if not x.is_meta and torch.is_autocast_enabled(device.type):
            return x.to(torch.get_autocast_dtype(device.type))
        return x

    def _fused_bias(self) -> Tensor | None:
        return self.bias if self._fuses_bias else None

    def _product(self, x: Tensor, ids: Tensor | None) -> Tensor:
        bias = self._fused_bias()
        if bias is not None and bias.dtype not in FLOATS:
            raise error(f"the bias cannot be {describe(bias)}", "convert the layer to bfloat16, float16 or float32")
        if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or torch.jit.is_tracing():
            return operators.product(x, self._handle, ids, bias, self.out_features)
        if any(forward_ad.unpack_dual(each).tangent is not None for each in (x, bias) if each is not None):
            raise error("a quantized layer has no forward-mode derivative", "use backward")
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return operators.EagerProduct.apply(x, self._handle, ids, bias, self.out_features)
        return self._weight.product(x, ids, bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Only the device is taken from `fn`, so no conversion of dtypes can reach the fields."""
        device = fn(torch.empty(1, dtype=torch.uint8, device=self._weight.device)).device
        if device != self._weight.device:
            stored = self.weight
            if stored.device.type == "meta":  # `to_empty`: any other move has already failed
                stored = blank(stored.format, stored.shape, torch.device("cpu"))
            self._hold(stored, device)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles take the stored layout, and prepare it again."""
        return {**super().__getstate__(), "_weight": self.weight, "_handle": torch.empty_like(self._handle)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(state["_weight"], state["_handle"].device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({f"{prefix}weight.{name}": field for name, field in self.weight.fields.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = {f"{prefix}weight.{name}": name for name in self.weight.fields}
        missing_keys += [key for key in names if key not in state_dict]
        if given := {name: state_dict[key] for key, name in names.items() if key in state_dict}:
            self._load_fields(given, f"{prefix}weight", local_metadata.get("assign_to_params_buffers", False))
        rest = {key: value for key, value in state_dict.items() if key not in names}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _load_fields(self, given: dict[str, Tensor], name: str, assign: bool) -> None:
        old = self.weight
        home = getattr(next(iter(given.values())), "device", old.device)  # `bind` refuses what is not a tensor
        kept = {field: tensor.to(home) for field, tensor in old.fields.items() if field not in given}
        new = old.format.bind(kept | given, old.shape, name=name)
        if assign:
            self._hold(new, home)
        elif old.device.type == "meta" != home.type:
            fix = "give assign=True, or call to_empty first"
            raise error(f"'{name}' is on the meta device, so nothing can be copied into it", fix)
        else:
            copies = {field: tensor.to(old.device, copy=True) for field, tensor in new.fields.items()}
            self._hold(replace(new, fields=copies), self._weight.device)


def blank(format: Format, shape: Sequence[int], device: torch.device) -> QuantizedTensor:
    """A weight of zero codes, for a state to be loaded into."""
    shape = checked_shape(format._ir, shape)
    fields = {}
    for name, stored in Storage(format._ir, shape).tensors.items():
        codes = torch.zeros(tuple(map(constant, stored.shape)), dtype=code_dtype(stored.word.bits), device=device)
        fields[name] = codes.view(torch_dtype(stored.word))
    return QuantizedTensor(format, fields, shape)


def check_finite(weight: Tensor, layer: str) -> None:
    """An `encode` would turn an infinity or a NaN, and the group that shares its scale, into ordinary numbers."""
    if weight.is_meta or not weight.numel() or not is_dense(weight):
        return
    values = weight.detach().float() if weight.element_size() == 1 else weight.detach()
    if not torch.stack(values.aminmax()).isfinite().all():
        place = (~values.isfinite()).nonzero()[0].tolist()
        message = f"cannot quantize {layer}: its weight is {values[tuple(place)].item()} at {place}"
        raise error(message, "repair the weight, or leave the layer in floats")


def quantized_layers(model: torch.nn.Module) -> list[QuantizedLayer]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if layers := [module for module in modules if isinstance(module, QuantizedLayer)]:
        return layers
    raise error(f"there is no quantized layer in {describe(model)}", "call gq.nn.quantize_(model, format) first")


def format_from(format: Format | str) -> Format:
    if isinstance(format, str):
        return _library_format(format)
    if not isinstance(format, Format):
        fix = 'name one in the library, such as "std.mx.mxfp4", or give the result of Spec.format'
        raise error(f"a format cannot be {describe(format)}", fix)
    return format


@lru_cache(maxsize=64)
def _library_format(text: str) -> Format:
    return loads("").format(text)


def _activation_format(given: Format | str) -> Format:
    format = format_from(given)
    if format._ir.encode is None:
        message = f"'{format.name}' has no encode, so activations cannot be quantized to it"
        raise error(message, 'use a format that has one, such as "std.scaled.fp8_row"')
    if len(format._ir.indices) > 2:
        raise error(f"'{format.name}' has more axes than the activations' [M, K]", "use a format of one or two axes")
    return format


def _as_bias(bias: Tensor, w: QuantizedTensor) -> torch.nn.Parameter:
    if not isinstance(bias, Tensor) or bias.dtype not in FLOATS or bias.shape != w.shape[:-1]:
        fix = f"give a bfloat16, float16 or float32 tensor of shape {list(w.shape[:-1])}, or None"
        raise error(f"the bias cannot be {describe(bias)}", fix)
    common_device({"weight": w.device, "bias": bias.device})
    return bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias.detach())
