"""Builds the transformers model that a config describes, and finds the setting to blame when that fails."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import Error, error

_UPGRADE = "upgrade transformers, or use gq.checkpoints.read; a folder's own code is never run"


def meta_model(transformers: Any, folder: Path, dtype: torch.dtype | None, tensors: int) -> Any:
    """The model on the meta device, for a checkpoint with this many tensors."""
    config = Settings.load(folder / "config.json")
    values = {key: value for key, value in config.values.items() if key != "quantization_config"}
    for path, value in _settings(values):
        if path[-1] in ("num_hidden_layers", "num_layers", "n_layer") and isinstance(value, int) and value > tensors:
            message = f"'{config.source}' has {'.'.join(path)} = {value}, but there are only {tensors} tensors"
            raise error(message, "check that it belongs to these weights")
    if not isinstance(kind := values.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise error(f"transformers has no model_type {json.dumps(kind)}, which '{config.source}' gives", _UPGRADE)
    try:
        return _built(transformers, values, dtype)
    except Error:
        raise
    except Exception as problem:  # a model's constructor meets a bad setting with any class of exception
        cause = f"{type(problem).__name__}: {' '.join(str(problem).split())[:300]}"
        blamed = " with ".join(_suspects(transformers, values, dtype)) or "the settings"
        message = f"transformers cannot use {blamed} in '{config.source}' ({cause})"
        raise error(message, "correct the config; for a new kind of model, upgrade transformers") from None


def _built(transformers: Any, values: dict[str, Any], dtype: torch.dtype | None) -> Any:
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    name = config.architectures[0] if config.architectures else None
    model_class = (
        getattr(transformers, name, None) if name else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    )
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        message = f"transformers has no model class for '{name or config.model_type}'"
        raise error(message, "upgrade transformers, or name a class under architectures in config.json")
    with torch.device("meta"):
        return model_class._from_config(config, dtype=dtype or config.dtype or torch.float32)


def _suspects(transformers: Any, values: dict[str, Any], dtype: torch.dtype | None) -> Iterator[str]:
    """Each setting without which the model can be built. transformers' own exception seldom names one."""
    found: list[tuple[str, ...]] = []
    for path, value in _settings(values):
        if path == ("model_type",) or any(inner[: len(path)] == path for inner in found):
            continue
        try:
            _built(transformers, _without(values, path), dtype)
        except Exception:
            continue
        found.append(path)
        yield f"{'.'.join(path)} = {json.dumps(value)[:100]}"


def _settings(values: dict[str, Any], outer: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every setting with the keys that lead to it, those inside an object before the object itself."""
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id", "quantization", "quantization_config"):
            yield from _settings(value, (*outer, key))
        yield (*outer, key), value


def _without(values: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    rest = {key: value for key, value in values.items() if key != path[0]}
    return rest | {path[0]: _without(values[path[0]], path[1:])} if path[1:] else rest
