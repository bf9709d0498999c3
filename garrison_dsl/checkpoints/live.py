"""Tensors and modules that TorchAO or bitsandbytes hold in memory."""

from __future__ import annotations

from typing import overload

import torch
from torch import Tensor

from garrison_dsl.checkpoints import bnb, torchao_tensors
from garrison_dsl.checkpoints.layers import naming
from garrison_dsl.errors import error
from garrison_dsl.nn import QuantLinear
from garrison_dsl.nn.conversion import after_replacing
from garrison_dsl.nn.parameter import QuantizedParameter
from garrison_dsl.tensors import QuantizedTensor

_LIBRARIES = ("torchao", "bitsandbytes")


@overload
def convert(value: Tensor) -> QuantizedTensor: ...
@overload
def convert(value: torch.nn.Module) -> torch.nn.Module: ...
def convert(value: Tensor | torch.nn.Module) -> QuantizedTensor | torch.nn.Module:
    """A quantized tensor as a `QuantizedTensor`, or a linear layer as a `QuantLinear`, sharing its codes.

    In any other module, the quantized linear layers are replaced in place, and the module is returned.
    """
    if not isinstance(value, torch.nn.Module):
        return _tensor(value)
    if _is_quantized_linear(value):
        return _linear(value)
    found = {name: each for name, each in value.named_modules(remove_duplicate=False) if _is_quantized_linear(each)}
    if not found:
        message = f"this {type(value).__name__} has no linear layer that TorchAO or bitsandbytes quantized"
        raise error(message, "to quantize float layers, use gq.nn.quantize_")
    # All are converted before any is replaced, so that a refusal leaves the model as it was.
    converted: dict[torch.nn.Module, QuantLinear] = {}
    for name, layer in found.items():
        if layer not in converted:
            with naming(name):
                converted[layer] = _linear(layer)
    for name, layer in found.items():
        value.set_submodule(name, converted[layer])
    after_replacing(value)
    return value


def _is_quantized_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) and bool(_library_classes(module.weight) or _library_classes(module))


def _library_classes(value: object) -> list[str]:
    return [each.__name__ for each in type(value).__mro__ if each.__module__.partition(".")[0] in _LIBRARIES]


def _linear(layer: torch.nn.Module) -> QuantLinear:
    weight, forward = layer.get_parameter("weight"), type(layer).forward
    if forward is not torch.nn.Linear.forward and forward.__module__.partition(".")[0] not in _LIBRARIES:
        raise error(f"{type(layer).__name__} has a forward of its own", "convert its .weight, and make a layer of that")
    if "Linear4bit" in _library_classes(layer):
        # Sharding can strip the parameter of its state, so the layer keeps it too.
        tensor = bnb.from_parameter(weight, getattr(weight, "quant_state", None) or layer.quant_state)
    else:
        tensor = _tensor(weight)
    bias = layer.bias
    converted = QuantLinear(tensor, bias if isinstance(bias, Tensor) else None).train(layer.training)
    # A bitsandbytes weight has the dtype of its bytes, and its state has that of its values.
    dtype = getattr(getattr(weight, "quant_state", None), "dtype", weight.dtype)
    if dtype.is_floating_point:
        converted.weight = QuantizedParameter.of(converted._weight, dtype)
    return converted


def _tensor(value: Tensor) -> QuantizedTensor:
    for name in _library_classes(value):
        if name == "Params4bit":
            return bnb.from_parameter(value, getattr(value, "quant_state", None))
        if name in torchao_tensors.READERS:
            return torchao_tensors.READERS[name](value)
    fix = f"give a Params4bit or one of TorchAO's {', '.join(torchao_tensors.READERS)}; Format.quantize takes floats"
    raise error(f"cannot convert a value of type {type(value).__name__}", fix)
