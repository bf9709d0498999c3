"""GPTQ, AWQ and MLX checkpoints."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from garrison_dsl.checkpoints import known
from garrison_dsl.checkpoints.binding import as_bytes, bind, exactly, fp4_shape, scale_type
from garrison_dsl.checkpoints.layers import Layer, Scheme
from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import error
from garrison_dsl.tensors import QuantizedTensor

_EXPERTS = ".experts."

# What is added to the stored zero points of each of AutoRound's GPTQ layouts, or None for AWQ's.
_AUTO_ROUND_PACKINGS = {"auto": 1, "auto_round": 0} | {
    f"auto_round:{name}": add
    for name, add in {"auto_gptq": 1, "gptq": 1, "gptqmodel": 0, "auto_awq": None, "awq": None}.items()
}


def gptq(config: Settings) -> Scheme:
    version = config.choice(config.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    known.check_gptqmodel(config, known.GPTQ)
    return _gptq(int(version == "gptq"), config.for_layer)


def _gptq(add: int, settings_for: Callable[[str], Settings]) -> Scheme:
    carries: dict[str, bool] = {}

    def read(layer: Layer) -> QuantizedTensor:
        own = settings_for(layer.name)
        bits = own.choice("bits", (2, 3, 4, 8))
        if add and layer.name not in carries:
            stack = _stack_of(layer)
            any_carry = any(_zero_points_carry(layer.remaining.get(f"{name}.qzeros"), bits) for name in stack)
            carries.update(dict.fromkeys(stack, any_carry))
        qweight, qzeros = layer.take(".qweight", 2), layer.take(".qzeros", 2)
        fields = {"qweight": qweight, "qzeros": qzeros, "scales": exactly(layer.take(".scales", 2), torch.float16)}
        groups = layer.indices(".g_idx") if own.get("desc_act") or layer.has(".g_idx") else None
        columns = qweight.shape[0] * 32 // bits if groups is None else len(groups)
        shape, group = (qweight.shape[1], columns), own.group("group_size", columns)
        shuffled = shuffled_groups(groups, group)
        g_idx = _in_order(columns, group) if shuffled is None else shuffled
        if add and carries[layer.name]:
            return bind(f"affine.gptq_carry({bits}, {group})", shape, g_idx=g_idx, **fields)
        if shuffled is None and not (own.get("desc_act") and _EXPERTS in layer.name):
            return bind(f"affine.gptq({bits}, {group}, add = {add})", shape, **fields)
        return bind(f"affine.gptq_act({bits}, {group}, add = {add})", shape, g_idx=g_idx, **fields)

    return Scheme((".qweight", ".qzeros"), read)


def awq(config: Settings) -> Scheme:
    config.choice(config.spelling("bits", "w_bit"), (4,))
    config.choice(config.spelling("version", "format"), ("gemm",), "gemm")
    if str(config.get("backend")).lower() == "llm-awq":
        raise config.refuse("backend", '"autoawq"')
    known.check_gptqmodel(config, known.AWQ)
    return _awq(config.for_layer)


def _awq(settings_for: Callable[[str], Settings]) -> Scheme:
    def read(layer: Layer) -> QuantizedTensor:
        own = settings_for(layer.name)
        own.choice(own.spelling("bits", "w_bit"), (4,))
        # Symmetric layers store their zero points too, so `zero_point` does not change how they are read.
        qweight, qzeros, scales = (layer.take(suffix, 2) for suffix in (".qweight", ".qzeros", ".scales"))
        columns, rows = qweight.shape[0], qweight.shape[1] * 8
        format = f"affine.awq({own.group(own.spelling('group_size', 'q_group_size'), columns)})"
        return bind(format, (rows, columns), qweight=qweight, qzeros=qzeros, scales=exactly(scales, torch.float16))

    return Scheme((".qweight", ".qzeros"), read)


def auto_round(config: Settings) -> Scheme:
    packing = config.choice("packing_format", _AUTO_ROUND_PACKINGS, "auto")
    extras = config.section("extra_config")
    for each in (config, *extras.sections()):
        for key in ("rotation_config", "rotation_configs"):
            if each.get(key):
                raise each.refuse(key, "null")
        each.warn_of_others(known.AUTO_ROUND)

    def settings_for(layer: str) -> Settings:
        """`extra_config` has the settings of some layers, by name or else by pattern."""
        patterns = (key for key in extras.values if extras.matches(f".*?(?:{key})", layer))
        own = config.updated(extras.section(layer if layer in extras.values else next(patterns, layer)))
        own.choice("data_type", ("int", "int_sym", "int_asym", "rtn_int_sym"), "int")
        return own

    add = _AUTO_ROUND_PACKINGS[packing]
    return _awq(settings_for) if add is None else _gptq(add, settings_for)


def mlx(config: Settings) -> Scheme:
    layers = [key for key, value in config.values.items() if isinstance(value, dict | bool)]
    for each in (config, *config.sections()):
        each.warn_of_others({*known.MLX, *layers})

    def read(layer: Layer) -> QuantizedTensor:
        # A layer's own entry stands alone: what it omits has MLX's default, not the model's setting.
        own = config.section(layer.name) if isinstance(config.get(layer.name), dict) else config
        mode = own.choice("mode", ("affine", "mxfp4", "mxfp8", "nvfp4"), "affine")
        scales = layer.take(".scales")
        words = layer.take(".weight", max(scales.dim(), 2))
        if mode == "affine":
            bits = own.choice("bits", (2, 3, 4, 5, 6, 8), 4)
            format = f"affine.mlx({bits}, {own.size('group_size', 64)}, {scale_type(scales)})"
            shape = (*words.shape[:-1], words.shape[-1] * 32 // bits)
            return bind(format, shape, weight=words, scales=scales, biases=layer.take(".biases"))
        if layer.has(".global_scale"):
            raise error("MLX's global_scale is not supported", "use a checkpoint that is quantized without one")
        codes = as_bytes(words)
        if mode == "nvfp4":
            return bind("mx.nvfp4", fp4_shape(codes), q=codes, s=scales, g=torch.ones(codes.shape[:-2]))
        return bind(f"mx.{mode}", fp4_shape(codes) if mode == "mxfp4" else codes.shape, q=codes, s=scales)

    return Scheme((".scales", ".biases"), read, library="mlx")


def shuffled_groups(groups: Tensor | None, group: int) -> Tensor | None:
    """Each column's group, or None where they are in order, which needs no look-up."""
    if groups is None or torch.equal(groups, _in_order(len(groups), group).long()):
        return None
    count = -(-len(groups) // group)
    if groups.min() < 0 or groups.max() >= count:
        raise error(f"g_idx names groups outside 0 to {count - 1}", "check the config's group_size")
    return groups.int()


def _in_order(columns: int, group: int) -> Tensor:
    return torch.arange(columns, dtype=torch.int32) // group


def _stack_of(layer: Layer) -> set[str]:
    """The layer, and the same projection of every other expert. They will be stacked, so they need one format."""
    head, _, rest = layer.name.partition(_EXPERTS)
    names = (f"{head}{_EXPERTS}{number}.{rest.partition('.')[2]}" for number in itertools.count())
    return {layer.name, *itertools.takewhile(lambda name: f"{name}.qzeros" in layer.remaining, names)}


def _zero_points_carry(qzeros: Tensor | None, bits: int) -> bool:
    """Version 1 subtracts from whole words, so a zero point of 0 is stored as all ones and borrows from the next."""
    if qzeros is None or 32 % bits or qzeros.dtype != torch.int32:
        return False
    ones = 2**bits - 1
    return any(((qzeros >> shift) & ones == ones).any() for shift in range(0, 32, bits))
