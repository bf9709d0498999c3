"""Brings a checkpoint's tensors to a model's own names and layouts, by the rules that transformers has for it."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loader
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter, WeightRenaming

from garrison_dsl.checkpoints import saved
from garrison_dsl.checkpoints.layers import Checkpoint
from garrison_dsl.errors import error
from garrison_dsl.hf.rows import Quantized, Values, rearranged
from garrison_dsl.nn.experts import is_transposed, projections_of
from garrison_dsl.nn.weight import Usage

# How quantizers name the gate, up and down projections of experts, whatever the architecture. `*` is an expert's
# number; the others are stacked already, by MLX or by Garrison.
_EXPERTS = (
    ("experts.*.gate_proj.weight", "experts.*.up_proj.weight", "experts.*.down_proj.weight"),
    ("experts.*.w1.weight", "experts.*.w3.weight", "experts.*.w2.weight"),
    ("switch_mlp.gate_proj.weight", "switch_mlp.up_proj.weight", "switch_mlp.down_proj.weight"),
    (None, "switch_mlp.fc1.weight", "switch_mlp.fc2.weight"),
    ("experts.gate_proj$", "experts.up_proj$", None),
)


def values_of(checkpoint: Checkpoint) -> Values:
    return {
        name: each if isinstance(each, Tensor) else Quantized((each,), checkpoint.usages.get(name, Usage()))
        for name, each in checkpoint.weights.items()
    }


def renamings(rules: Sequence[Any]) -> list[Any]:
    return [rule for rule in rules if isinstance(rule, WeightRenaming)]


def for_model(model: Any, checkpoint: Checkpoint) -> Values:
    """Garrison saves a model's own layouts, so only the renamings apply to its checkpoints."""
    rules = get_model_conversion_mapping(model)
    rules = renamings(rules) if checkpoint.library == saved.METHOD else rules
    return converted(model, values_of(checkpoint), [*rules, *_expert_rules(model)])


def converted(model: Any, values: Values, rules: Sequence[Any]) -> Values:
    """Tensors for which the model has no place keep their names, as far as the renamings take them."""
    own, prefix = model.state_dict(), model.base_model_prefix
    names, converters = renamings(rules), [rule for rule in rules if isinstance(rule, WeightConverter)]
    results: Values = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(values, key=loader.dot_natural_key):
        name, pattern = loader.rename_source_key(key, names, converters, prefix, own)
        if name not in own:
            name, pattern = loader.rename_source_key(key, [] if key in own else names, [], prefix, own)
        if pattern is None:
            results[name] = values[key]
        else:
            groups[name][key] = pattern
    by_pattern = {pattern: rule for rule in reversed(converters) for pattern in rule.source_patterns}
    for name, patterns in groups.items():
        convert = partial(_convert, model, by_pattern[next(iter(patterns.values()))], name, patterns)
        try:
            results |= rearranged(convert, {key: values[key] for key in patterns})
        except (RuntimeError, ValueError, IndexError, KeyError) as problem:
            message = f"transformers cannot make '{name}' of '{next(iter(patterns))}' and its like ({problem})"
            raise error(message, "check that config.json belongs to these weights") from None
    return results


def original_names(model: Any, names: Sequence[str]) -> dict[str, str]:
    """The names of the architecture's first checkpoints, which every version of transformers and vLLM read."""
    rules = renamings(get_model_conversion_mapping(model, add_legacy=False))
    if model.config.model_type != type(model.config).model_type:
        rules = []  # the saved config names its class's type, so a loader will not find these rules
    backwards = [rule.reverse_transform() for rule in reversed(rules) if not isinstance(rule, loader.PrefixChange)]
    originals = {name: loader.rename_source_key(name, backwards, [])[0] for name in names}
    return {
        name: old if loader.rename_source_key(old, rules, [])[0] == name else name for name, old in originals.items()
    }


def _convert(
    model: Any, rule: Any, name: str, patterns: Mapping[str, str], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)
    for key, tensor in tensors.items():
        rule.add_tensor(name, key, patterns[key], tensor)
    results = rule.convert(name, model=model, config=model.config)
    return {target: each[0] if isinstance(each, list) else each for target, each in results.items()}


def _expert_rules(model: Any) -> Iterator[Any]:
    module = next((each for each in model.modules() if projections_of(each)), None)
    if module is None or not getattr(module, "is_concatenated", True):
        return
    inputs, down = projections_of(module)
    last = [Transpose(1, 2)] if is_transposed(module) else []
    for gate_name, up_name, down_name in _EXPERTS:
        stack = [MergeModulelist(0)] if "*" in up_name else []
        if inputs == "gate_up_proj" and gate_name:
            yield WeightConverter([gate_name, up_name], f"experts.{inputs}", [*stack, Concatenate(1), *last])
        elif inputs == "up_proj" and down_name:
            yield WeightConverter(up_name, f"experts.{inputs}", [*stack, Concatenate(1), *last])
        if down_name:
            yield WeightConverter(down_name, f"experts.{down}", [*stack, Concatenate(1), *last])
