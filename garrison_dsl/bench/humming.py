"""Humming as a peer. It quantizes the weights again itself, and uses its own default tilings."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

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
_GATED_SILU = "a / (1.0f + __expf(-a)) * b"
_ACTIVATIONS: dict[str, dict[str, object]] = {
    "bfloat16": {},
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_group": {"dtype": "float8e4m3", "group_size": 128},
}


def humming_layer(workload: Workload, w: QuantizedTensor, dense: Tensor) -> Callable[..., Callable[[], Tensor]]:
    *experts, n, k = w.shape
    layer = _module("layer").HummingLayer(
        n,
        k,
        weight_config=dict(_WEIGHTS[workload.weights]),
        input_config=dict(_ACTIVATIONS[workload.activations]),
        num_experts=experts[0] if experts else None,
        torch_dtype=torch.bfloat16,
    )
    layer.to(w.device).load_from_unquantized(dense)
    layer.transform()
    return partial(_grouped if experts else _dense, workload, layer)


def _dense(workload: Workload, layer: Any, x: Tensor | QuantizedTensor) -> Callable[[], Tensor]:
    tilings = json.dumps(_tilings(workload, layer, "dense", x.shape[0]))
    if isinstance(x, QuantizedTensor):
        return partial(layer, x.fields["q"], input_scale=x.fields["s"].view(x.shape[0], -1), tuning_config=tilings)
    product = partial(layer, x, tuning_config=tilings)
    if workload.form != "gated":
        return product
    gate = partial(_module("ops").process_input, activation_type="binary_split", activation_impl=_GATED_SILU)
    return lambda: gate(product())[0]


def _grouped(workload: Workload, layer: Any, x: Tensor, ids: Tensor) -> Callable[[], Tensor]:
    """Humming is handed the tokens already sorted by expert, so the sort is not in its time."""
    tilings = _tilings(workload, layer, "indexed", ids.numel())
    block_m = next(tiling["block_shape"][0] for low, high, tiling in tilings if low < ids.numel() <= high)
    *_, order, experts, count = _module("testing.data").generate_moe_tensors(ids, layer.num_experts, "indexed", block_m)
    return partial(
        layer,
        x,
        sorted_ids=order,
        expert_ids=experts,
        num_tokens_padded=count,
        top_k=ids.shape[1],
        compute_config=json.dumps({"gemm_type": "indexed"}),
        tuning_config=json.dumps(tilings),
    )


def _tilings(workload: Workload, layer: Any, kind: str, rows: int) -> list[Any]:
    """Humming's defaults for the ranges of rows that are timed. Left to itself, it would compile every range."""
    timed = {rows, *(cell["M"] * cell.get("J", 1) for cell in workload.cells)}
    defaults = _module("tune").get_heuristics_config(layer.humming_config, gemm_type=kind)
    return [entry for entry in defaults if any(entry[0] < each <= entry[1] for each in timed)]


def _module(name: str) -> Any:
    return importlib.import_module(f"humming.{name}")
