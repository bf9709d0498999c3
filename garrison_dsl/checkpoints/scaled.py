"""FP8, ModelOpt and gpt-oss checkpoints."""

from __future__ import annotations

import torch

from garrison_dsl.checkpoints import known
from garrison_dsl.checkpoints.binding import bind, bind_scaled, fp4_shape
from garrison_dsl.checkpoints.layers import STATIC_FP8, STATIC_NVFP4, Layer, Scheme
from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import error
from garrison_dsl.nn.weight import Usage
from garrison_dsl.tensors import QuantizedTensor

_MODELOPT = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def fp8(config: Settings) -> Scheme:
    config.choice("expert_dtype", ("fp8",), "fp8")
    known.check_gptqmodel(config, known.FP8)
    _block(config)

    def read(layer: Layer) -> QuantizedTensor:
        own = config.for_layer(layer.name)
        # Scales multiply, whatever "inv" in their name suggests, unless GPTQModel says otherwise.
        divide = own.choice("weight_scale_semantics", ("multiplier", "inverse"), "multiplier") == "inverse"
        scales = layer.take(".weight_scale" if layer.has(".weight_scale") else ".weight_scale_inv")
        codes = layer.take(".weight", 2)
        if codes.dtype == torch.int8:
            raise error("int8 weights in an FP8 checkpoint are packed FP4", "use a checkpoint that is all FP8")
        # transformers takes a config that names no block for one of 128 by 128.
        in_blocks = scales.dim() == 2 and scales.shape not in ((1, 1), (len(codes), 1))
        return bind_scaled(codes, scales, _block(own) or ((128, 128) if in_blocks else None), divide=divide)

    def static_usage(layer: Layer) -> Usage | None:
        return layer.static_usage(".input_scale", STATIC_FP8) or layer.static_usage(".activation_scale", STATIC_FP8)

    return Scheme((".weight_scale", ".weight_scale_inv"), read, static_usage=static_usage)


def _block(config: Settings) -> tuple[int, int] | None:
    if config.choice("weight_scale_method", ("block", "row", "tensor"), "block") != "block":
        return None
    if config.get("weight_block_size"):
        return config.sizes("weight_block_size")
    return (1, 32) if str(config.get("quant_method")).lower() == "mxfp8" else None


def modelopt(config: Settings) -> Scheme:
    mixed = config.choice("quant_algo", (*_MODELOPT, "MIXED_PRECISION")) == "MIXED_PRECISION"
    listed = config.section("quantized_layers")
    for each in (config, *listed.sections()):
        each.choice("has_zero_point", (False,), False)
        each.choice("pre_quant_scale", (False,), False)
        each.warn_of_others(known.MODELOPT)

    def read(layer: Layer) -> QuantizedTensor:
        own = _nearest_entry(listed, layer.name) if mixed else config
        codes, scales = layer.take(".weight", 2), layer.take(".weight_scale")
        if "NVFP4" not in own.choice("quant_algo", _MODELOPT):
            return bind_scaled(codes, scales)
        own.choice("group_size", (16,), 16)
        return bind("mx.nvfp4", fp4_shape(codes), q=codes, s=scales, g=layer.take(".weight_scale_2"))

    def static_usage(layer: Layer) -> Usage | None:
        algorithm = (_nearest_entry(listed, layer.name) if mixed else config).choice("quant_algo", _MODELOPT)
        format = {"NVFP4": STATIC_NVFP4, "FP8": STATIC_FP8}.get(algorithm)
        return layer.static_usage(".input_scale", format) if format else None

    return Scheme((".weight_scale", ".weight_scale_2"), read, static_usage=static_usage)


def _nearest_entry(listed: Settings, layer: str) -> Settings:
    """An entry covers the layers below it, as that of `mlp.experts` covers every expert's projections."""
    name = layer
    while name and name not in listed.values:
        name = name.rpartition(".")[0]
    return listed.section(name or layer)


def gpt_oss(config: Settings) -> Scheme:
    config.warn_of_others(known.COMMON)

    def read(layer: Layer) -> QuantizedTensor:
        codes, scales = layer.take("_blocks", 4).flatten(2), layer.take("_scales", 3)
        beyond_ocp = bool((scales.view(torch.uint8) == 255).any())
        return bind("mx.mxfp4_wide" if beyond_ocp else "mx.mxfp4", fp4_shape(codes), q=codes, s=scales)

    return Scheme(("_blocks", "_scales"), read, weight_suffix="")
