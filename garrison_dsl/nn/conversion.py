"""Changing a model's layers in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from tqdm import tqdm  # pyrefly: ignore[untyped-import]

from garrison_dsl.errors import Error, error
from garrison_dsl.nn.base import quantized_layers
from garrison_dsl.nn.formats import format_from
from garrison_dsl.nn.layers import QuantLinear
from garrison_dsl.nn.weight import Weight, check_finite
from garrison_dsl.tensors import Format
from garrison_dsl.tensors.binding import checked_shape, describe

Filter = Callable[[torch.nn.Linear, str], bool]


def quantize_(
    model: torch.nn.Module,
    format: Format | str,
    filter: Filter | None = None,
    *,
    activations: Format | str | None = None,
) -> None:
    """Replace each `torch.nn.Linear` for which `filter(layer, name)` holds by a `QuantLinear`.

    Subclasses are left alone: they may compute something else, or be read by their parent, as in attention.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        fix = "give the module that holds the layers; for one layer, use QuantLinear.from_float"
        raise error(f"cannot replace the layers of {describe(model)}", fix)
    if filter is not None and not callable(filter):
        raise error(f"the filter cannot be {describe(filter)}", "give a function of a layer and its name")
    format = format_from(format)
    for names in tqdm(_chosen(model, format, filter), "quantizing", leave=False, unit="layer", disable=None):
        layer = QuantLinear.from_float(_linear_at(model, names[0]), format, activations=activations)
        for name in names:
            model.set_submodule(name, layer)
    unfuse_encoders(model)


def stream_(model: torch.nn.Module, enabled: bool = True) -> None:
    """Keep the weights of every quantized layer in host memory, and copy each to its device for the time of a call."""
    for layer in quantized_layers(model):
        weight = layer._weight
        layer._hold(Weight(weight.stored, weight.device, replace(weight.usage, streamed=enabled)))


def _chosen(model: torch.nn.Module, format: Format, filter: Filter | None) -> list[list[str]]:
    """The names of each layer, all checked before one is changed. Holding the layers would keep their floats alive."""
    names: dict[torch.nn.Module, list[str]] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if type(layer) is torch.nn.Linear and (filter is None or filter(layer, name)):
            try:
                checked_shape(format._ir, layer.weight.shape)
            except Error as problem:
                first = problem.diagnostics[0]
                message = f"cannot quantize '{name}': {first.message}"
                raise error(message, f"leave it out with a filter, or {first.fix}", first.span) from None
            check_finite(layer.weight, repr(name))
            names.setdefault(layer, []).append(name)
    if not names:
        raise error("there is no torch.nn.Linear to quantize", "check the filter, and that the model is not quantized")
    return list(names.values())


def unfuse_encoders(model: torch.nn.Module) -> None:
    """At inference, torch's own encoder would hand each `.weight` to a fused operator instead of calling the layer."""
    for module in model.modules():
        is_encoder = isinstance(module, torch.nn.TransformerEncoderLayer | torch.nn.TransformerEncoder)
        if not is_encoder or not any(isinstance(each, QuantLinear) for each in module.modules()):
            continue
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        else:
            module.use_nested_tensor = False


def _linear_at(model: torch.nn.Module, name: str) -> torch.nn.Linear:
    layer = model.get_submodule(name)
    assert isinstance(layer, torch.nn.Linear)
    return layer
