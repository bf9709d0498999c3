"""Builds a transformers model around a checkpoint's quantized weights."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.checkpoints.architecture import meta_model
from garrison_dsl.checkpoints.experts import holds_experts, take_experts
from garrison_dsl.checkpoints.extras import require
from garrison_dsl.checkpoints.layers import Weights, naming
from garrison_dsl.checkpoints.reading import read
from garrison_dsl.errors import error
from garrison_dsl.nn import QuantLinear
from garrison_dsl.tensors import QuantizedTensor

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_BELONGS = "that config.json belongs to these weights; those that transformers splits or transposes are not supported"
_LISTED_NAMES = 3

# For quantized activations and caches, which stay in floats here; and a table that the model computes.
_NOT_NEEDED = re.compile(
    r"\.(input_(global_)?scale(_ub)?|(input|output|activation|kv?|v|q)_(scale|zero_point)|inv_freq)$"
)


def load_model(
    folder: str | os.PathLike[str], *, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> Any:
    """The folder's transformers model, in eval mode, with a `QuantLinear` for each quantized linear layer.

    `dtype` is that of the activations and the other weights; by default, the config's.
    """
    transformers = require("transformers", "loading a model")
    folder = Path(folder).expanduser()
    if folder.is_file():
        raise error(f"'{folder}' is a file", "give a Hugging Face folder; gq.checkpoints.read takes GGUF files")
    if dtype is not None and dtype not in _DTYPES:
        raise error(f"a model cannot have the dtype {dtype!r}", f"give one of {', '.join(map(str, _DTYPES))}")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as problem:
        raise error(f"cannot use the device {device!r}: {problem}", 'give one device, such as "cpu"') from None
    weights = read(folder)
    model = _empty_model(transformers, folder, dtype, len(weights))
    weights = _renamed(model, weights)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    for target, source in ties.items():
        if target in weights:  # a file may keep either name of a tied pair
            weights.setdefault(source, weights[target])
    for target, source in ties.items():
        if source in weights:
            weights.setdefault(target, weights[source])
    _replace_layers(model, weights, model.config.dtype)
    _scale_activations(model, weights)
    _fill_floats(model, weights, model.config.dtype)
    ignored = [_NOT_NEEDED, *(model._keys_to_ignore_on_load_unexpected or ())]
    if unused := [name for name in weights if not any(re.search(pattern, name) for pattern in ignored)]:
        warnings.warn(f"{type(model).__name__} does not use {_listing(unused)}", stacklevel=2)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        try:
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        except (OSError, TypeError, ValueError) as problem:
            raise error(f"cannot use the generation config: {problem}", "correct or remove the file") from None
    return model.to(device).eval()


def _empty_model(transformers: Any, folder: Path, dtype: torch.dtype | None, tensors: int) -> Any:
    """Its parameters take no memory. Only the buffers that no checkpoint holds have values."""
    model = meta_model(transformers, folder, dtype, tensors)
    for name, buffer in list(model.named_non_persistent_buffers()):
        _set(model, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model


def _renamed(model: Any, weights: Weights) -> Weights:
    """Under the names that this version of transformers gives them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    own, prefix = model.state_dict().keys(), f"{model.base_model_prefix}."
    renamed: Weights = {}
    for name, tensor in weights.items():
        if name not in own:
            for rule in rules:
                name, _ = rule.rename_source_key(name)
        renamed[prefix + name if name not in own and prefix + name in own else name] = tensor
    return renamed


def _replace_layers(model: torch.nn.Module, weights: Weights, dtype: torch.dtype) -> None:
    for name, module in list(model.named_modules()):
        with naming(name):
            take = take_experts if holds_experts(module) else _take_linear
            if (layer := take(name, module, weights, dtype)) is not None:
                model.set_submodule(name, layer)


def _take_linear(name: str, module: torch.nn.Module, weights: Weights, dtype: torch.dtype) -> QuantLinear | None:
    weight, kind = weights.get(f"{name}.weight"), type(module).__name__
    # A subclass with its own forward, such as a router, may compute something else. Falcon's does not.
    is_linear = type(module).forward is torch.nn.Linear.forward or kind == "FalconLinear"
    if not isinstance(weight, QuantizedTensor) or not (is_linear or kind == "Conv1D"):
        return None
    shape = module.get_parameter("weight").shape
    _check_shape("the weight", weight, shape if is_linear else shape[::-1])  # quantizers transpose a Conv1D
    del weights[f"{name}.weight"]
    bias = weights.pop(f"{name}.bias", None)
    if not isinstance(bias, Tensor):
        if module.bias is not None:
            raise error(f"there is no tensor '{name}.bias'", "check that config.json belongs to these weights")
        return QuantLinear(weight)
    # Some GPTQ writers save a bias of zeros for a layer that has none.
    return QuantLinear(weight, None if module.bias is None and not bias.any() else bias.to(dtype))


class _ScaledActivation(torch.nn.Module):
    def __init__(self, act: torch.nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, torch.nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales


def _scale_activations(model: Any, weights: Weights) -> None:
    """Where AWQ scaled up the columns of a weight that follows an activation, it divides that activation to match."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(scales := weights.get(f"{name}.scales"), Tensor) and not module.state_dict():
            model.set_submodule(name, _ScaledActivation(module, scales.to(model.config.dtype)))
            del weights[f"{name}.scales"]


def _fill_floats(model: Any, weights: Weights, dtype: torch.dtype) -> None:
    empty = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor.is_meta}
    if missing := [name for name in empty if name not in weights]:
        message = f"the checkpoint lacks {_listing(missing)}, which {type(model).__name__} needs"
        raise error(message, f"check {_BELONGS}")
    kept_wide = model._get_dtype_plan(dtype)
    sources = {name: weights.pop(name) for name in empty}
    made: dict[int, Tensor] = {}  # tied names have one source, and so get one parameter
    for name, slot in empty.items():
        source = sources[name]
        _check_shape(f"'{name}'", source, slot.shape)
        if id(source) not in made:
            value = source.dequantize() if isinstance(source, QuantizedTensor) else source
            value = value.to(torch.float32 if any(re.search(each, name) for each in kept_wide) else slot.dtype)
            is_parameter = isinstance(slot, torch.nn.Parameter)
            made[id(source)] = torch.nn.Parameter(value, slot.requires_grad) if is_parameter else value
        _set(model, name, made[id(source)])


def _check_shape(what: str, tensor: Tensor | QuantizedTensor, wanted: torch.Size) -> None:
    if tuple(tensor.shape) != tuple(wanted):
        message = f"the config gives {what} the shape {list(wanted)}, but the checkpoint has {list(tensor.shape)}"
        raise error(message, f"check {_BELONGS}")


def _set(model: torch.nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_LISTED_NAMES])) + more
