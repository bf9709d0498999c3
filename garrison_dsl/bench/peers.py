"""Other ways to compute `x @ w.T`. Each is given the weights that Garrison's stand for."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from garrison_dsl.bench.workloads import Workload
from garrison_dsl.runtime.timing import copies_needed


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    layers: Sequence[Callable[..., torch.Tensor]]
    tolerance: float  # of its output's relative error, which includes any quantizing of its own


def peers_for(workload: Workload, weights: torch.Tensor, stored_bytes: int) -> list[Peer]:
    device, dense = weights.device, weights.bfloat16()
    copies = [dense.clone() for _ in range(copies_needed(dense.nbytes, device))]
    plain = [partial(torch.nn.functional.linear, weight=each) for each in copies]
    peers = [Peer("cuBLAS bf16" if device.type == "cuda" else "torch bf16", f"torch {torch.__version__}", plain, 0.01)]
    if workload.humming and device.type == "cuda" and importlib.util.find_spec("humming"):
        layers = [_humming_layer(workload, dense) for _ in range(copies_needed(stored_bytes, device))]
        peers.append(Peer("Humming", importlib.metadata.version("humming-kernels"), layers, 0.15))
    return peers


def _humming_layer(workload: Workload, weights: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    layer_type = importlib.import_module("humming.layer").HummingLayer
    layer = layer_type(*weights.shape, weight_config=dict(workload.humming or {}), torch_dtype=weights.dtype).cuda()
    layer.load_from_unquantized(weights)
    layer.transform()
    return layer
