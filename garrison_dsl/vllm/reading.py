"""A checkpoint as vLLM's models would see it if it were in floats, with stand-ins for its quantized weights."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import Tensor

import garrison_dsl as gq
from garrison_dsl import checkpoints
from garrison_dsl.errors import error
from garrison_dsl.vllm.options import EXAMPLE, Options
from garrison_dsl.vllm.tracing import Source, StandIn

# A quantized weight always ends in [N, K]. These are [K, N] in their models' float checkpoints.
_TRANSPOSED = {"gpt2": r"\.c_(attn|proj|fc)\.weight$", "gpt_oss": r"\.experts\.\w+$"}
_STACK = re.compile(r"(.*)\.(?:experts|switch_mlp)\.(gate_up|gate|up|down)_proj(?:\.weight)?")
_INPUT_SCALES = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")

# What a model calls its experts' gate, up and down projections. Ungated experts have only the first and the last.
ExpertNames = tuple[str, str | None, str]


def float_view(
    folder: str, options: Options, model_type: str, dtype: torch.dtype, expert_names: ExpertNames | None
) -> Iterator[tuple[str, Tensor]]:
    weights = checkpoints.read(folder)
    is_quantized = any(isinstance(w, gq.QuantizedTensor) for w in weights.values())
    if is_quantized and options.format:
        raise error(f"'{folder}' is quantized already", "leave out the setting 'format', or serve a float model")
    if not is_quantized and not options.format:
        raise error(f"'{folder}' is in floats, and no format was given to quantize it to", f"add {EXAMPLE}")
    usages = checkpoints.read_activations(folder, static=options.static_activations)
    for name, w in sorted(weights.items()):
        if not isinstance(w, gq.QuantizedTensor):
            layer, _, own = name.rpartition(".")
            if own not in _INPUT_SCALES or not isinstance(weights.get(f"{layer}.weight"), gq.QuantizedTensor):
                yield name, w
            continue
        activations, input_scale = usages.get(name, (None, None))
        stand_in = StandIn(Source(name, w, activations, input_scale), dtype)
        if model_type in _TRANSPOSED and re.search(_TRANSPOSED[model_type], name):
            yield name, stand_in.mT
        elif expert_names and len(w.shape) == 3 and (match := _STACK.fullmatch(name)):
            yield from _one_by_one(match[1], match[2], stand_in, expert_names)
        else:
            yield name, stand_in


def _one_by_one(block: str, kind: str, stack: Tensor, names: ExpertNames) -> Iterator[tuple[str, Tensor]]:
    """Every model loads experts that are stored one by one, but models differ on the names and axes of a stack."""
    gate, up, down = names
    parts = {"gate_up": (gate, up), "gate": (gate,), "up": (up or gate,), "down": (down,)}[kind]
    for expert, matrix in enumerate(stack):
        for part, rows in zip(parts, matrix.chunk(len(parts))):
            yield f"{block}.experts.{expert}.{part}.weight", rows
