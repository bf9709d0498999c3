"""Mixtures of experts in transformers, which holds all of a layer's experts in one module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.nn.layers import QuantExperts
from garrison_dsl.nn.parameter import QuantizedParameter
from garrison_dsl.nn.weight import Weight

_LAYOUTS = (("gate_up_proj", "down_proj"), ("up_proj", "down_proj"))


def projections_of(module: torch.nn.Module) -> tuple[str, ...]:
    """The names of the two stacks of weights, or none if this is not transformers' module of experts."""
    if not hasattr(module, "_apply_gate"):
        return ()
    return next((names for names in _LAYOUTS if module._parameters.keys() >= set(names)), ())


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether its float weights end in [K, N], as those of GPT-2's `Conv1D` and of gpt-oss's experts do."""
    return type(module).__name__ == "Conv1D" or bool(projections_of(module) and getattr(module, "is_transposed", False))


def oriented(module: torch.nn.Module, weight: Tensor) -> Tensor:
    """One of the module's float weights as [..., N, K], or the other way round."""
    return weight.mT if is_transposed(module) else weight


class ExpertsBlock(torch.nn.Module):
    """Replaces that module. `inputs` is the gate and up projections, fused or apart; `gating` is what is left."""

    def __init__(self, module: Any, weights: Mapping[str, Sequence[Weight]]) -> None:
        super().__init__()
        self.names, self.transposed = projections_of(module), is_transposed(module)
        inputs, [down] = (_projection(module, name, weights[name]) for name in self.names)
        self.inputs, self.down, self.num_experts = torch.nn.ModuleList(inputs), down, down.num_experts
        for name, _ in list(module.named_parameters(recurse=False)):
            if name.removesuffix("_bias") in self.names:
                delattr(module, name)
        self.gating: Any = module
        self.train(module.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        parts = [projection(hidden_states, top_k_index) for projection in self.inputs]
        activation = self.gating._apply_gate if self.names[0] == "gate_up_proj" else self.gating.act_fn
        y = self.down(activation(parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)), top_k_index)
        if getattr(self.gating, "has_post_expert_norm", False):
            y = self.gating._apply_post_expert_norm(y.flatten(0, -2), top_k_index.flatten()).view_as(y)
        return (y * top_k_weights.unsqueeze(-1)).sum(-2).to(hidden_states.dtype)

    def projections(self) -> dict[str, list[Any]]:
        """The layers that stand for each of the module's stacks."""
        return dict(zip(self.names, (list(self.inputs), [self.down])))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The first release's `quantize_` left experts in floats. A state of such a model has them quantized here."""
        for (name, layers), own in zip(self.projections().items(), ("inputs.0", "down")):
            if len(layers) == 1 and isinstance(values := state_dict.get(prefix + name), Tensor) and values.dim() == 3:
                del state_dict[prefix + name]
                values = values.mT if self.transposed else values
                weight = layers[0]._weight
                state_dict[f"{prefix}{own}.weight"] = weight.encoding(values, values.dtype) or weight.stored
                if f"{prefix}{name}_bias" in state_dict:
                    state_dict[f"{prefix}{own}.bias"] = state_dict.pop(f"{prefix}{name}_bias")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _projection(module: torch.nn.Module, name: str, parts: Sequence[Weight]) -> list[QuantExperts]:
    layers = [QuantExperts(part.stored) for part in parts]
    for layer, part in zip(layers, parts):
        layer.weight = QuantizedParameter.of(part, module.get_parameter(name).dtype)
    if (bias := getattr(module, f"{name}_bias", None)) is not None:
        for layer, own in zip(layers, bias.detach().split([layer.out_features for layer in layers], dim=1)):
            layer.bias = torch.nn.Parameter(own.contiguous(), bias.requires_grad)
    return layers
