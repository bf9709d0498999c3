"""A module's quantized `weight` in its `state_dict`: each field under `weight.<field>`, and the format in the metadata.

A saved model also has a marker under `weight` itself. A loader that does not know Garrison finds the marker's shape
wrong and stops, where it would have filled a missing weight with random numbers.
"""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.nn import operators
from garrison_dsl.nn.formats import format_in, record_of
from garrison_dsl.nn.parameter import QuantizedParameter
from garrison_dsl.tensors import Format, QuantizedTensor


def store_by_fields(module: torch.nn.Module) -> None:
    module.register_state_dict_post_hook(_save)
    module.register_load_state_dict_pre_hook(_load)


def marker(content: dict[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)


def marker_content(value: object) -> dict[str, Any] | None:
    """None for anything but a marker."""
    if not isinstance(value, Tensor) or value.dtype != torch.uint8 or value.dim() != 1 or value.is_meta:
        return None
    try:
        content = json.loads(value.cpu().numpy().tobytes())
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and "format" in content else None


def _save(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    if not isinstance(weight := module.weight, QuantizedParameter):
        return
    del state[f"{prefix}weight"]
    state.update({f"{prefix}weight.{name}": field for name, field in weight._weight.stored.fields.items()})
    if f"{prefix}bias" in state:
        state[f"{prefix}bias"] = state.pop(f"{prefix}bias")
    if record := record_of(weight.format):
        metadata["format"] = record


def _load(
    module: torch.nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Takes the fields out of the state, and leaves under `weight` what torch's own loading should put there."""
    if not isinstance(parameter := module.weight, QuantizedParameter):
        return
    key, weight = f"{prefix}weight", parameter._weight
    whole, state[key] = state.get(key), parameter
    given = {name: state.pop(f"{key}.{name}") for name in weight.field_names if f"{key}.{name}" in state}
    recorded = marker_content(whole) or metadata
    if isinstance(whole, QuantizedTensor):
        _check_format(key, whole.format, weight.format)
        given = whole.fields
    elif "format" in recorded:
        _check_format(key, format_in(recorded["format"]), weight.format)
    elif isinstance(whole, Tensor) and isinstance(module, torch.nn.Embedding):
        state[key] = parameter.copy_(whole)  # the first release dequantized embeddings, and saved them so
        return
    elif whole is not None:
        unexpected.append(key)
    missing += [f"{key}.{name}" for name in weight.field_names if name not in given]
    if not given:
        return
    home = getattr(next(iter(given.values())), "device", weight.device)  # `bind` refuses what is not a tensor
    kept = {} if given.keys() >= set(weight.field_names) else weight.stored_on(home).fields
    new = weight.format.bind(kept | given, weight.shape, name=key)
    if metadata.get("assign_to_params_buffers"):
        state[key] = QuantizedParameter.of(weight.with_stored(new, home), parameter.dtype)
    elif weight.device.type == "meta" != home.type:
        fix = "give assign=True, or call to_empty first"
        raise error(f"'{key}' is on the meta device, so nothing can be copied into it", fix)
    else:
        operators.write(parameter._handle, new)


def _check_format(key: str, saved: Format, own: Format) -> None:
    if not saved._ir.reads_like(own._ir):
        other = f"another format named {own.name}" if saved.name == own.name else own.name
        message = f"'{key}' was saved as {saved.name}, but its layer holds {other}"
        raise error(message, "quantize the model to the format of the state, and load it then")
