"""Garrison's own checkpoints, which `save_pretrained` writes: their config, written and read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from garrison_dsl.checkpoints.layers import Checkpoint, Layer, naming
from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import error
from garrison_dsl.nn.base import usage_of
from garrison_dsl.nn.formats import format_in, record_of
from garrison_dsl.nn.state import marker_content
from garrison_dsl.nn.weight import Weight
from garrison_dsl.tensors import Format

METHOD, VERSION = "garrison", 1


def config_for(weights: Mapping[str, Weight]) -> dict[str, Any]:
    formats: dict[str, Any] = {}
    keys: dict[Format, str] = {}

    def key_of(format: Format) -> str:
        if format not in keys:
            keys[format] = f"{format.name} #{len(formats)}" if format.name in formats else format.name
            formats[keys[format]] = stored_record(format)
        return keys[format]

    entries: dict[str, dict[str, Any]] = {}
    for name, weight in weights.items():
        entries[name] = {"format": key_of(weight.format), "shape": list(weight.shape)}
        entry = entries[name]
        if weight.usage.activations:
            entry["activations"] = key_of(weight.usage.activations)
        if weight.usage.input_scale is not None:
            entry["input_scale"] = weight.usage.input_scale
    return {"quant_method": METHOD, "version": VERSION, "formats": formats, "weights": entries}


def stored_record(format: Format) -> dict[str, Any]:
    if (record := record_of(format)) is None:
        message = f"the format '{format.name}' came from a kernel's output, so its text is not known"
        raise error(message, "bind the weight's fields to the result of Spec.format")
    return record


def check_version(config: Settings) -> None:
    if config.size("version") > VERSION:
        message = f"'{config.source}' has {config.prefix}version = {config.get('version')}, from a later Garrison"
        raise error(message, "upgrade Garrison")


@dataclass(frozen=True)
class Saved:
    """Reads as a `Scheme` does, but by the config's list of weights."""

    config: Settings

    def gather(self, tensors: Mapping[str, Tensor], static_activations: bool = False) -> Checkpoint:
        check_version(self.config)
        self.config.warn_of_others(("quant_method", "version", "formats", "weights"))
        remaining = {name: tensor for name, tensor in tensors.items() if marker_content(tensor) is None}
        entries = self.config.section("weights")
        checkpoint = Checkpoint({}, library=METHOD if entries.values else None)
        for name in sorted(entries.values.keys() - remaining.keys()):  # a float model may share the config
            entry, layer = entries.section(name), Layer(name, remaining)
            entry.warn_of_others(("format", "shape", "activations", "input_scale"))
            with naming(name):
                format = self._format(entry, "format")
                fields = {member.name: layer.take(f".{member.name}") for member in format._ir.members}
                checkpoint.weights[name] = format.bind(fields, entry.get("shape"))
                if entry.get("activations"):
                    checkpoint.usages[name] = usage_of(self._format(entry, "activations"), entry.get("input_scale"))
        if stray := next((name for name in remaining if ".weight." in name), None):
            message = f"'{self.config.source}' does not record the format of '{stray}'"
            raise error(message, "call gq.hf.attach(model) on the whole model, and save it again")
        checkpoint.weights.update(remaining)
        return checkpoint

    def _format(self, entry: Settings, key: str) -> Format:
        formats = self.config.section("formats").values
        if not isinstance(name := entry.get(key), str) or name not in formats:
            raise entry.refuse(key, "a key of formats")
        return format_in(formats[name])
