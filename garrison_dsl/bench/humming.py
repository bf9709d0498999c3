"""Humming as a peer. It quantizes the weights again itself, and uses its own default tilings."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from garrison_dsl.bench.workloads import Workload
from garrison_dsl.tensors import QuantizedTensor

_WEIGHTS: dict[str, dict[str, object]] = {
    "int4_group": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
_GATED_SILU = {"activation_type": "binary_split", "activation_impl": "a / (1.0f + __expf(-a)) * b"}
_ACTIVATIONS: dict[str, dict[str, object]] = {
    "bfloat16": {},
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_group": {"dtype": "float8e4m3", "group_size": 128},
}


def humming_layer(workload: Workload, w: QuantizedTensor, values: Tensor) -> Callable[..., Callable[[], Tensor]]:
    layer = transformed(workload.weights, workload.activations, values)
    return partial(_grouped if values.dim() == 3 else _dense, workload, layer)


def transformed(weights: str, activations: str, values: Tensor, multiple: int = 1) -> Any:
    """A layer that is ready to be called. N and K are padded to a `multiple`."""
    *experts, n, k = values.shape
    layer = _module("layer").HummingLayer(
        n,
        k,
        weight_config=dict(_WEIGHTS[weights]),
        input_config=dict(_ACTIVATIONS[activations]),
        pad_n_to_multiple=multiple,
        pad_k_to_multiple=multiple,
        num_experts=experts[0] if experts else None,
        torch_dtype=torch.bfloat16,
    )
    layer.to(values.device).load_from_unquantized(values)
    layer.transform()
    return layer


def default_tilings(layer: Any, kind: str, timed: Collection[int], is_held_to_sm80: bool = False) -> list[Any]:
    """Those for the ranges of rows that are timed. Left to itself, Humming would compile every range."""
    tune, own = _module("tune"), layer.humming_config.sm_version
    with patch.dict(tune.heuristics_map, {own: tune.heuristics_map[80]} if is_held_to_sm80 else {}):
        defaults = tune.get_heuristics_config(layer.humming_config, gemm_type=kind)
    settings = {"mma_type": "mma"} if is_held_to_sm80 else {"use_pdl": own >= 90}
    # Its launcher looks up the kernel for one row in every routed call.
    wanted = (entry for entry in defaults if any(entry[0] < each <= entry[1] for each in (1, *timed)))
    return [[low, high, tiling | settings] for low, high, tiling in wanted]


def dense(layer: Any, tilings: list[Any]) -> Callable[..., Tensor]:
    return partial(layer, tuning_config=json.dumps(tilings))


def indexed(layer: Any, tilings: list[Any], ids: Tensor) -> Callable[..., Tensor]:
    """Humming is handed the tokens already sorted by expert, so the sort is not in its time."""
    block_m = next(tiling["block_shape"][0] for low, high, tiling in tilings if low < ids.numel() <= high)
    *_, order, experts, count = _module("testing.data").generate_moe_tensors(ids, layer.num_experts, "indexed", block_m)
    return partial(
        dense(layer, tilings),
        sorted_ids=order,
        expert_ids=experts,
        num_tokens_padded=count,
        top_k=ids.shape[1],
        compute_config=json.dumps({"gemm_type": "indexed"}),
    )


def gated(layer: Any, products: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gated SiLU as `layer` takes it, with its groups' scales if it is quantized. It is a dependent launch."""
    process = _module("forward").may_process_input
    return process(layer.humming_config, products, **_GATED_SILU, use_pdl=True)[:2]


def _dense(workload: Workload, layer: Any, x: Tensor | QuantizedTensor) -> Callable[[], Tensor]:
    product = dense(layer, default_tilings(layer, "dense", _timed(workload, x.shape[0]), workload.is_held_to_sm80))
    if isinstance(x, QuantizedTensor):
        return partial(product, x.fields["q"], input_scale=x.fields["s"].view(x.shape[0], -1))
    if workload.form == "gated":
        return lambda: gated(layer, product(x))[0]
    return partial(product, x, use_pdl=not workload.is_held_to_sm80)


def _grouped(workload: Workload, layer: Any, x: Tensor, ids: Tensor) -> Callable[[], Tensor]:
    tilings = default_tilings(layer, "indexed", _timed(workload, ids.numel()), workload.is_held_to_sm80)
    return partial(indexed(layer, tilings, ids), x)


def _timed(workload: Workload, rows: int) -> set[int]:
    return {rows, *(cell["M"] * cell.get("J", 1) for cell in workload.cells)}


def _module(name: str) -> Any:
    return importlib.import_module(f"humming.{name}")
