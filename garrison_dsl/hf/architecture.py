"""Builds the transformers model that a config describes, and finds the setting to blame when that fails."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import Error, error

_UPGRADE = "upgrade transformers, or use gq.checkpoints.read; a folder's own code is never run"
_QUANTIZATION = ("quantization", "quantization_config", "compression_config")


def meta_model(config: Settings, dtype: torch.dtype | None, tensors: int) -> Any:
    """The model on the meta device, for a checkpoint with this many tensors."""
    values = _without_quantization(config.values)
    for path, value in _settings(values):
        if path[-1] in ("num_hidden_layers", "num_layers", "n_layer") and isinstance(value, int) and value > tensors:
            message = f"'{config.source}' has {'.'.join(path)} = {value}, but there are only {tensors} tensors"
            raise error(message, "check that it belongs to these weights")
    if not isinstance(kind := values.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise error(f"transformers has no model_type {json.dumps(kind)}, which '{config.source}' gives", _UPGRADE)
    try:
        return _built(values, dtype)
    except Error:
        raise
    except Exception as problem:  # a model's constructor meets a bad setting with any class of exception
        cause = f"{type(problem).__name__}: {' '.join(str(problem).split())[:300]}"
        blamed = " with ".join(_suspects(values, dtype)) or "the settings"
        message = f"transformers cannot use {blamed} in '{config.source}' ({cause})"
        raise error(message, "correct the config; for a new kind of model, upgrade transformers") from None


def _without_quantization(values: dict[str, Any]) -> dict[str, Any]:
    """Those settings would tell transformers, and later readers, that the layers are another library's."""
    kept = {key: value for key, value in values.items() if key not in _QUANTIZATION}
    return {
        key: _without_quantization(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in kept.items()
    }


def _built(values: dict[str, Any], dtype: torch.dtype | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:  # only from a file does transformers read all that it writes
        Path(folder, "config.json").write_text(json.dumps(values))
        config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    name = config.architectures[0] if config.architectures else None
    model_class = (
        getattr(transformers, name, None) if name else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    )
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        message = f"transformers has no model class for '{name or config.model_type}'"
        raise error(message, "upgrade transformers, or name a class under architectures in config.json")
    with torch.device("meta"):
        return model_class._from_config(config, dtype=dtype or config.dtype or torch.float32)


def _suspects(values: dict[str, Any], dtype: torch.dtype | None) -> Iterator[str]:
    """Each setting without which the model can be built. transformers' own exception seldom names one."""
    found: list[tuple[str, ...]] = []
    for path, value in _settings(values):
        if path == ("model_type",) or any(inner[: len(path)] == path for inner in found):
            continue
        try:
            _built(_without(values, path), dtype)
        except Exception:
            continue
        found.append(path)
        yield f"{'.'.join(path)} = {json.dumps(value)[:100]}"


def _settings(values: dict[str, Any], outer: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every setting with the keys that lead to it, those inside an object before the object itself."""
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            yield from _settings(value, (*outer, key))
        yield (*outer, key), value


def _without(values: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    rest = {key: value for key, value in values.items() if key != path[0]}
    return rest | {path[0]: _without(values[path[0]], path[1:])} if path[1:] else rest
