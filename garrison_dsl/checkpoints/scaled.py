"""FP8, ModelOpt and gpt-oss checkpoints."""

from __future__ import annotations

import torch

from garrison_dsl.checkpoints.binding import bind, bind_scaled, fp4_shape
from garrison_dsl.checkpoints.layers import Layer, Scheme
from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.tensors import QuantizedTensor

_MODELOPT = ("NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def fp8(config: Settings) -> Scheme:
    block = config.sizes("weight_block_size") if config.get("weight_block_size") else None

    def read(layer: Layer) -> QuantizedTensor:
        # Both multiply, whatever "inv" suggests.
        scales = layer.take(".weight_scale" if layer.has(".weight_scale") else ".weight_scale_inv")
        return bind_scaled(layer.take(".weight", 2), scales, block)

    return Scheme((".weight_scale", ".weight_scale_inv"), read)


def modelopt(config: Settings) -> Scheme:
    mixed = config.choice("quant_algo", (*_MODELOPT, "MIXED_PRECISION")) == "MIXED_PRECISION"

    def read(layer: Layer) -> QuantizedTensor:
        own = config.section("quantized_layers").section(layer.name) if mixed else config
        codes, scales = layer.take(".weight", 2), layer.take(".weight_scale")
        if own.choice("quant_algo", _MODELOPT) != "NVFP4":
            return bind_scaled(codes, scales)
        own.choice("group_size", (16,), 16)
        return bind("mx.nvfp4", fp4_shape(codes), q=codes, s=scales, g=layer.take(".weight_scale_2"))

    return Scheme((".weight_scale", ".weight_scale_2"), read)


def gpt_oss(config: Settings) -> Scheme:
    def read(layer: Layer) -> QuantizedTensor:
        codes, scales = layer.take("_blocks", 4).flatten(2), layer.take("_scales", 3)
        beyond_ocp = bool((scales.view(torch.uint8) == 255).any())
        return bind("mx.mxfp4_wide" if beyond_ocp else "mx.mxfp4", fp4_shape(codes), q=codes, s=scales)

    return Scheme(("_blocks", "_scales"), read, weight_suffix="")
