"""FP8, ModelOpt and gpt-oss checkpoints."""

from __future__ import annotations

import torch

from garrison_dsl.checkpoints.binding import bind, bind_scaled, fp4_shape
from garrison_dsl.checkpoints.layers import Layer, Scheme
from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import error
from garrison_dsl.tensors import QuantizedTensor

_MODELOPT = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def fp8(config: Settings) -> Scheme:
    config.choice("expert_dtype", ("fp8",), "fp8")
    implied = (1, 32) if config.get("quant_method") == "mxfp8" else None
    stated = config.sizes("weight_block_size") if config.get("weight_block_size") else implied

    def read(layer: Layer) -> QuantizedTensor:
        # Both multiply, whatever "inv" suggests.
        scales = layer.take(".weight_scale" if layer.has(".weight_scale") else ".weight_scale_inv")
        codes = layer.take(".weight", 2)
        if codes.dtype == torch.int8:
            raise error("int8 weights in an FP8 checkpoint are packed FP4", "use a checkpoint that is all FP8")
        # transformers takes a config that names no block for one of 128 by 128.
        in_blocks = scales.dim() == 2 and scales.shape not in ((1, 1), (len(codes), 1))
        return bind_scaled(codes, scales, stated or ((128, 128) if in_blocks else None))

    return Scheme((".weight_scale", ".weight_scale_inv"), read)


def modelopt(config: Settings) -> Scheme:
    mixed = config.choice("quant_algo", (*_MODELOPT, "MIXED_PRECISION")) == "MIXED_PRECISION"

    def read(layer: Layer) -> QuantizedTensor:
        own = config.section("quantized_layers").section(layer.name) if mixed else config
        codes, scales = layer.take(".weight", 2), layer.take(".weight_scale")
        if "NVFP4" not in own.choice("quant_algo", _MODELOPT):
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
