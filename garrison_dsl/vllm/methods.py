"""The classes through which vLLM's layers call Garrison's. `loading` fills them, or hands a float layer back."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, GateLinear, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


def method_for(layer: torch.nn.Module) -> QuantizeMethodBase | None:
    if isinstance(layer, GateLinear):  # a router picks its kernel by its method, before any weight is read
        return UnquantizedLinearMethod()
    if isinstance(layer, LinearBase | VocabParallelEmbedding):
        return DenseMethod()
    return ExpertsMethod(layer.moe_config) if isinstance(layer, RoutedExperts) else None


class DenseMethod(LinearMethodBase):
    """For linear layers, embeddings and the output head."""

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        layer.weight = _placeholder(shape, params_dtype, input_dim=1, output_dim=0, **attributes)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = layer.garrison(x)
        return y if bias is None else y + bias

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return layer.garrison.lookup(ids)


class ExpertsMethod(FusedMoEMethodBase):
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        shapes = {"w13": (2 * inner if self.moe.is_act_and_mul else inner, hidden_size), "w2": (hidden_size, inner)}
        for name, (rows, columns) in shapes.items():
            setattr(layer, f"{name}_weight", _placeholder((num_experts, rows, columns), params_dtype, **attributes))
            if self.moe.has_bias:
                setattr(
                    layer, f"{name}_bias", parameter(torch.zeros(num_experts, rows, dtype=params_dtype), attributes)
                )

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *args: Any) -> tuple[int, int]:
        """vLLM pads only for all-to-all kernels that this method does not use."""
        return hidden_size, intermediate_size

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Tensor:
        """vLLM runs the shared experts itself, and sums over the workers."""
        return layer.garrison(x, topk_ids, topk_weights)


def parameter(data: Tensor, attributes: dict[str, Any]) -> torch.nn.Parameter:
    made = torch.nn.Parameter(data, requires_grad=False)
    vars(made).update(attributes)
    return made


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype, **attributes: Any) -> torch.nn.Parameter:
    """A weight that takes no memory. It is all NaN, so that code which multiplies by it cannot pass unnoticed."""
    return parameter(torch.full((), math.nan, dtype=dtype).expand(shape), {**attributes, "is_placeholder": True})
