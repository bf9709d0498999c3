"""Other ways to run a block. Each has dependent launch, and is handed the tokens already sorted by expert."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from garrison_dsl.bench import humming
from garrison_dsl.bench.block_workloads import EPSILON, Model
from garrison_dsl.bench.peers import Layer, Peer
from garrison_dsl.tensors import QuantizedTensor

_GROUP = 128  # of DeepGEMM's scales, and of the rows that it gives one expert at a time
_MOST_MASKED = 256  # tokens, up to which each expert has room for all of them
_TOLERANCE = 0.35  # Humming quantizes each of three to five weights again


def _humming(model: Model, weights: Mapping[str, QuantizedTensor], dense: Mapping[str, Tensor]) -> Layer:
    stacked = {**dense, "up": torch.cat([dense["gate"], dense["up"]], -2)}
    layers = {
        name: humming.transformed(model.weights, model.activations, stacked[name], multiple=_GROUP)
        for name in stacked.keys() - {"gate"}
    }
    slots = model.sizes.get("J", 1)
    kind, timed = "indexed" if model.is_routed else "dense", [rows * slots for rows in model.rows]
    tilings = {name: humming.default_tilings(layer, kind, timed) for name, layer in layers.items()}
    gate = partial(humming.gated, layers["down"])

    def experts(x: Tensor, ids: Tensor, p: Tensor) -> Callable[[], Tensor]:
        up = humming.indexed(layers["up"], tilings["up"], ids.view(-1, slots))
        down = humming.indexed(layers["down"], tilings["down"], ids.view(-1, 1))

        def call() -> Tensor:
            a, scales = gate(up(x, use_pdl=True))
            return torch.bmm(p.view(-1, 1, slots), down(a, input_scale=scales).view(len(x), slots, -1))

        return call

    def layer(x: Tensor, skip: Tensor, gain: Tensor, next_gain: Tensor) -> Callable[[], Tensor]:
        out, up, down, qkv = (humming.dense(layers[name], tilings[name]) for name in ("out", "up", "down", "qkv"))
        add_norm = _compiled(_add_norm, x.device)

        def call() -> Tensor:
            h, normed = add_norm(out(x), skip, gain)
            return qkv(add_norm(down(gate(up(normed))[0]), h, next_gain)[1])

        return call

    return experts if model.is_routed else layer


def _add_norm(x: Tensor, skip: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    h = x + skip
    return h, F.rms_norm(h.float(), [h.shape[-1]], gain.float(), EPSILON).to(h.dtype)


def _deep_gemm(model: Model, weights: Mapping[str, QuantizedTensor], dense: Mapping[str, Tensor]) -> Layer:
    """The masked layout for decoding, and the contiguous one for many tokens. The glue touches no row of padding."""
    library, (experts, slots, width, inner) = importlib.import_module("deep_gemm"), map(model.sizes.__getitem__, "EJKI")
    library._C.set_pdl(True)
    up, down = (_codes_and_scales([weights[name] for name in names]) for names in (("gate", "up"), ("down",)))

    def layer(x: Tensor, ids: Tensor, p: Tensor) -> Callable[[], Tensor]:
        counts, is_masked = ids.bincount(minlength=experts), len(x) <= _MOST_MASKED
        rooms = _padded(torch.full_like(counts, len(x)) if is_masked else counts)
        order, places = ids.argsort(stable=True), torch.empty_like(ids, dtype=torch.int64)
        shifts = (rooms - counts).cumsum(0) - (rooms - counts)
        places[order] = torch.arange(len(ids), device=x.device) + shifts[ids[order]]
        total = int(rooms.sum())
        shape = (experts, total // experts) if is_masked else (total,)
        # All routings of one size get the same buffers, so that the glue is compiled once.
        buffers = _buffers(total if is_masked else _padded(len(ids)) + experts * _GROUP, width, inner, x.device)
        if is_masked:
            routing = {"masked_m": counts.int(), "expected_m": -(-len(ids) // experts)}
            multiply = partial(library.fp8_m_grouped_gemm_nt_masked, **routing)
        else:
            layout = ids.new_full(shape, -1).index_put_((places,), ids)
            multiply = partial(library.m_grouped_fp8_gemm_nt_contiguous, grouped_layout=layout)
        first, second = (_Operands(shape, places, *each) for each in buffers)
        spread, gate, gather = (_compiled(each, x.device) for each in (_spread, _gate, _gather))

        def call() -> Tensor:
            spread(x, *first.destination)
            multiply(first.a, up, first.d)
            gate(first.output, *second.destination)
            multiply(second.a, down, second.d)
            return gather(second.output, places.view(-1, slots), p.view(-1, slots))

        return call

    return layer


class _Operands:
    """One grouped GEMM's input and output, as DeepGEMM takes them and as the glue does. Scales have rows innermost."""

    def __init__(self, shape: tuple[int, ...], places: Tensor, codes: Tensor, scales: Tensor, output: Tensor) -> None:
        *leading, pitch = shape
        total, groups = torch.Size(shape).numel(), codes.shape[1] // _GROUP
        own = scales[: total * groups].view(*leading, groups, pitch).mT
        self.a = codes[:total].view(torch.float8_e4m3fn).view(*shape, -1), own
        self.output, self.d = output, output[:total].view(*shape, -1)
        first_scales = places // pitch * groups * pitch + places % pitch
        self.destination = codes, scales, places, first_scales, places.new_tensor(pitch)


def _spread(x: Tensor, codes: Tensor, scales: Tensor, places: Tensor, first_scales: Tensor, pitch: Tensor) -> None:
    """Quantizes each row once, and writes it to the places of all its experts."""
    values = x.float().unflatten(-1, (-1, _GROUP))
    scale = values.abs().amax(-1).clamp(min=1e-10) / torch.finfo(torch.float8_e4m3fn).max
    rounded = (values / scale[..., None]).flatten(1).to(torch.float8_e4m3fn).view(torch.uint8)
    codes[places.view(len(x), -1)] = rounded[:, None]
    scales[first_scales.view(len(x), -1, 1) + torch.arange(scale.shape[1], device=x.device) * pitch] = scale[:, None]


def _gate(products: Tensor, codes: Tensor, scales: Tensor, places: Tensor, first_scales: Tensor, pitch: Tensor) -> None:
    gate, up = products[places].float().chunk(2, -1)
    _spread(F.silu(gate) * up, codes, scales, places, first_scales, pitch)


def _gather(each: Tensor, places: Tensor, p: Tensor) -> Tensor:
    return (each[places].float() * p[..., None]).sum(1).to(each.dtype)


def _codes_and_scales(weights: list[QuantizedTensor]) -> tuple[Tensor, Tensor]:
    codes = torch.cat([each.fields["q"].view(torch.uint8) for each in weights], 1)
    return codes.view(torch.float8_e4m3fn), torch.cat([each.fields["s"] for each in weights], 1)


def _padded(rows: Any) -> Any:
    return (rows + _GROUP - 1) // _GROUP * _GROUP


@lru_cache(maxsize=1)
def _buffers(rows: int, width: int, inner: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    zeros = partial(torch.zeros, device=device)
    return [
        (zeros(rows, k, dtype=torch.uint8), zeros(rows * k // _GROUP), zeros(rows, n, dtype=torch.bfloat16))
        for k, n in ((width, 2 * inner), (inner, width))
    ]


@cache
def _compiled(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """For each size by itself, which gives Inductor's fastest kernels."""
    return torch.compile(function, fullgraph=True, dynamic=False) if device.type == "cuda" else function


BLOCK_PEERS = {
    peer.name: peer
    for peer in (
        Peer("Humming", "humming-kernels", _humming, _TOLERANCE, is_dependent=True),
        Peer("DeepGEMM", "sgl-deep-gemm", _deep_gemm, 0.1, is_dependent=True),
    )
}
