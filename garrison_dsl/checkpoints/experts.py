"""Mixtures of experts in transformers, which holds all of a layer's experts in one module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from garrison_dsl.checkpoints.layers import Weights
from garrison_dsl.errors import error
from garrison_dsl.nn import QuantExperts
from garrison_dsl.tensors import QuantizedTensor

# What checkpoints call each expert's gate, up and down projections.
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class GatedExperts(torch.nn.Module):
    """`inputs` is the gate and up projections, fused or apart. `gating` is the replaced module, emptied."""

    def __init__(self, inputs: list[QuantExperts], down: QuantExperts, gating: torch.nn.Module) -> None:
        super().__init__()
        self.inputs, self.down, self.num_experts = torch.nn.ModuleList(inputs), down, down.num_experts
        for name, _ in list(gating.named_parameters(recurse=False)):
            delattr(gating, name)
        self.gating: Any = gating

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        parts = [projection(hidden_states, top_k_index) for projection in self.inputs]
        gated = self.gating._apply_gate(parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1))
        return (self.down(gated, top_k_index) * top_k_weights.unsqueeze(-1)).sum(-2).to(hidden_states.dtype)


def holds_experts(module: torch.nn.Module) -> bool:
    own = {name for name, _ in module.named_parameters()}
    return hasattr(module, "_apply_gate") and own - {"gate_up_proj_bias", "down_proj_bias"} == {
        "gate_up_proj",
        "down_proj",
    }


def take_experts(name: str, module: torch.nn.Module, weights: Weights, dtype: torch.dtype) -> GatedExperts | None:
    """Removes the module's tensors from `weights`. Experts that are not quantized stay, under the module's names."""
    down = module.get_parameter("down_proj")
    count, hidden, inner = down.mT.shape if getattr(module, "is_transposed", False) else down.shape
    if isinstance(weights.get(f"{name}.down_proj"), QuantizedTensor):
        stacks = [_take(weights, f"{name}.{part}") for part in ("gate_up_proj", "down_proj")]
        shapes = [(count, 2 * inner, hidden), (count, hidden, inner)]
        biased = hasattr(module, "down_proj_bias")
        biases = [_take(weights, f"{name}.{part}_proj_bias") if biased else None for part in ("gate_up", "down")]
    elif parts := next((each for each in _SPELLINGS if f"{name}.0.{each[0]}.weight" in weights), None):
        stacks = [_stacked([_take(weights, f"{name}.{e}.{part}.weight") for e in range(count)]) for part in parts]
        shapes, biases = [(count, inner, hidden), (count, inner, hidden), (count, hidden, inner)], [None] * 3
        if len(floats := [stack for stack in stacks if isinstance(stack, Tensor)]) == 3:
            weights |= {f"{name}.gate_up_proj": torch.cat(floats[:2], dim=1), f"{name}.down_proj": floats[2]}
            return None
    else:
        return None
    layers = [_projection(*each, dtype) for each in zip(stacks, biases, shapes)]
    return GatedExperts(layers[:-1], layers[-1], module)


def _projection(
    stack: Tensor | QuantizedTensor, bias: Tensor | QuantizedTensor | None, shape: tuple[int, ...], dtype: torch.dtype
) -> QuantExperts:
    if not isinstance(stack, QuantizedTensor):
        raise error("only some of the experts' projections are quantized", "use a checkpoint in which all or none are")
    if stack.shape != shape:
        message = f"the config gives a projection the shape {list(shape)}, but the checkpoint has {list(stack.shape)}"
        raise error(message, "check that config.json belongs to these weights")
    return QuantExperts(stack, bias.to(dtype) if isinstance(bias, Tensor) else None)


def _take(weights: Weights, name: str) -> Tensor | QuantizedTensor:
    if name not in weights:
        raise error(f"there is no tensor '{name}'", "check that config.json belongs to these weights")
    return weights.pop(name)


def _stacked(experts: list[Tensor | QuantizedTensor]) -> Tensor | QuantizedTensor:
    if len({(getattr(each, "format", None), tuple(each.shape)) for each in experts}) > 1:
        raise error("the experts differ in format or shape", "use a checkpoint whose experts are quantized alike")
    quantized = [each for each in experts if isinstance(each, QuantizedTensor)]
    if not quantized:
        return torch.stack([each for each in experts if isinstance(each, Tensor)])
    first = quantized[0]
    fields = {field: torch.stack([each.fields[field] for each in quantized]) for field in first.fields}
    return first.format.bind(fields, (len(quantized), *first.shape))
