"""The 4-bit weights of bitsandbytes, saved or live."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from garrison_dsl.checkpoints import known
from garrison_dsl.checkpoints.binding import bind
from garrison_dsl.checkpoints.layers import Layer, Scheme
from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import error
from garrison_dsl.tensors import QuantizedTensor

_TABLES = {"nf4": "nf4", "fp4": "bnb_fp4"}
_STATE = ".weight.quant_state.bitsandbytes__"


def bitsandbytes(config: Settings) -> Scheme:
    config.choice("load_in_8bit", (False,), False)
    config.warn_of_others(known.BITSANDBYTES)
    stated = config.choice("bnb_4bit_quant_type", _TABLES, "fp4")

    def read(layer: Layer) -> QuantizedTensor:
        suffix = _STATE + next((kind for kind in _TABLES if layer.has(_STATE + kind)), stated)
        text = bytes(layer.take(suffix, 1).view(torch.uint8).tolist())
        return _read(layer, Settings.parse(text, layer.name + suffix))

    return Scheme((".weight.absmax", ".weight.quant_map"), read)


def from_parameter(parameter: Tensor, state: Any) -> QuantizedTensor:
    """A `Params4bit`, or its bare data, with its `QuantState`."""
    if state is None:
        raise error("this bitsandbytes weight is not quantized yet", "move it to a device first, with .to(device)")
    parts, data = state.as_dict(), parameter.data
    if getattr(state, "packing_format_for_cpu", False):
        data, parts["absmax"] = _in_row_order(data), state.absmax.t().float().flatten()
    tensors = {f".weight.{name}": part for name, part in parts.items() if isinstance(part, Tensor)}
    settings = {name: part for name, part in parts.items() if not isinstance(part, Tensor)}
    return _read(Layer("", tensors | {".weight": data}), Settings(settings, "quant_state"))


def _read(layer: Layer, state: Settings) -> QuantizedTensor:
    arguments = f"({_TABLES[state.choice('quant_type', _TABLES)]}, {state.size('blocksize')})"
    state.warn_of_others(known.BITSANDBYTES_STATE)
    layer.optional(".weight.quant_map")  # the library's kernels, too, go by quant_type
    # The bytes may be disguised as floats, for sharded training.
    codes, absmax = layer.take(".weight").flatten().view(torch.uint8), layer.take(".weight.absmax")
    if state.get("nested_offset") is None:
        return bind(f"bnb.bnb4{arguments}", state.sizes("shape"), q=codes, absmax=absmax)
    state.choice("nested_blocksize", (256,))
    offset = state.get("nested_offset")
    if not isinstance(offset, int | float) or not abs(offset) <= torch.finfo(torch.float32).max:
        raise state.refuse("nested_offset", "a finite number")
    return bind(
        f"bnb.bnb4_nested{arguments}",
        state.sizes("shape"),
        q=codes,
        absmax=absmax,
        code2=layer.take(".weight.nested_quant_map"),
        absmax2=layer.take(".weight.nested_absmax"),
        offset=torch.tensor(float(offset), dtype=torch.float32, device=codes.device),
    )


def _in_row_order(packed: Tensor) -> Tensor:
    """Undoes what a layer's first call does to its weight on a CPU with AVX-512 bfloat16.

    There, 32 bytes hold two columns of 32 rows. Their axes are (row % 16, column), and the nibble is row // 16.
    """
    tiles = packed.view(len(packed) // 32, -1, 16, 2)
    halves = [(codes[..., 0] << 4 | codes[..., 1]).transpose(1, 2) for codes in (tiles & 15, tiles >> 4)]
    return torch.cat(halves, dim=1)
