"""Quantized weights as other libraries wrote them, bound to the standard library's formats."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from garrison_dsl.language import loads_module
from garrison_dsl.tensors import Format, QuantizedTensor

_BNB = {"q": "weight", "absmax": "weight.absmax"}
_BNB_NESTED = _BNB | {"code2": "weight.nested_quant_map", "absmax2": "weight.nested_absmax", "offset": "nested_offset"}
_TORCHAO = {"q": "_weight_qdata", "s": "_weight_scale"}
_TORCHAO_NVFP4 = _TORCHAO | {"g": "_weight_per_tensor_scale"}
_SCALED = {"q": "weight", "s": "weight_scale"}
_PACKED = {"q": "weight_packed", "s": "weight_scale"}
_GPTQ = {name: name for name in ("qweight", "qzeros", "scales")}
_GPTQ_ACT = _GPTQ | {"g_idx": "g_idx"}
_MLX = {name: name for name in ("weight", "scales", "biases")}
_GPT_OSS = {"q": "down_proj_blocks", "s": "down_proj_scales"}
_GGUF = {"blocks": "weight"}

# The gguf package reads scale code 255 as 2^128, where gguf_mxfp4 has NaN.
_GGUF_WIDE = """
format gguf_mxfp4_wide[n, k] {
  blocks: struct[n, k // 32] { s: uint8; q: float4_e2m1fn[k % 16, k % 32 // 16] }
  decode 2 * q * exp2(s - 128)
}"""

# file: (what must precede the format, the format, each field's tensor in the file)
_FILES = {
    "awq_int4": ("use std.affine", "awq(128)", _GPTQ),
    "bitnet_autobitlinear": ("use std.bitnet", "bitnet", _SCALED),
    "bitnet_bitlinear": ("use std.bitnet", "bitnet(divide = 1)", _SCALED),
    "bnb_fp4": ("use std.bnb", "bnb4(bnb_fp4)", _BNB),
    "bnb_nf4": ("use std.bnb", "bnb4", _BNB),
    "bnb_nf4_double": ("use std.bnb", "bnb4_nested", _BNB_NESTED),
    "bnb_nf4_double_bf16": ("use std.bnb", "bnb4_nested", _BNB_NESTED),
    "bnb_nf4_straddle": ("use std.bnb", "bnb4", _BNB),
    "ct_fp8_block": ("use std.scaled", "per_block(float8_e4m3fn, rows = 128, scale = bfloat16)", _SCALED),
    "ct_int4_asym": ("use std.ct", "ct_int_zero", _PACKED | {"z": "weight_zero_point"}),
    "ct_int4_sym": ("use std.ct", "ct_int", _PACKED),
    "ct_nvfp4": ("use std.ct", "ct_nvfp4", _PACKED | {"g": "weight_global_scale"}),
    "gguf_iq4_nl": ("use std.gguf", "iq4_nl", _GGUF),
    "gguf_mxfp4": ("use std.gguf", "gguf_mxfp4", _GGUF),
    "gguf_mxfp4_edge": (_GGUF_WIDE, "gguf_mxfp4_wide", _GGUF),
    "gguf_q4_0": ("use std.gguf", "q4_0", _GGUF),
    "gguf_q4_1": ("use std.gguf", "q4_1", _GGUF),
    "gguf_q4_k": ("use std.gguf", "q4_k", _GGUF),
    "gguf_q5_0": ("use std.gguf", "q5_0", _GGUF),
    "gguf_q6_k": ("use std.gguf", "q6_k", _GGUF),
    "gguf_q8_0": ("use std.gguf", "q8_0", _GGUF),
    "gptoss_mxfp4": ("use std.mx", "mxfp4", _GPT_OSS),
    "gptoss_mxfp4_edge": ("use std.mx", "mxfp4_wide", _GPT_OSS),
    "gptq_int3": ("use std.affine", "gptq(3, group = 128)", _GPTQ),
    "gptq_int4_actorder": ("use std.affine", "gptq_act(4, group = 128)", _GPTQ_ACT),
    "gptq_int4_asym": ("use std.affine", "gptq(4, group = 128)", _GPTQ),
    "gptq_int4_sym": ("use std.affine", "gptq(4, group = 128)", _GPTQ),
    "gptq_int4_v2": ("use std.affine", "gptq(4, group = 128, add = 0)", _GPTQ),
    "gptq_int4_zero0_edge": ("use std.affine", "gptq_carry(4, group = 128)", _GPTQ_ACT),
    "gptq_int8": ("use std.affine", "gptq(8, group = 128)", _GPTQ),
    "mlx_int3": ("use std.affine", "mlx(3)", _MLX),
    "mlx_int4": ("use std.affine", "mlx(4)", _MLX),
    "mlx_int6": ("use std.affine", "mlx(6)", _MLX),
    "modelopt_nvfp4": ("use std.mx", "nvfp4", _SCALED | {"g": "weight_scale_2"}),
    "torchao_fp8_perrow": ("use std.scaled", "fp8_row", _TORCHAO),
    "torchao_mxfp4": ("use std.mx", "mxfp4", _TORCHAO),
    "torchao_mxfp4_edge": ("use std.mx", "mxfp4", _TORCHAO),
    "torchao_mxfp6_e2m3": ("use std.mx", "mx_bytes(float6_e2m3fn)", _TORCHAO),
    "torchao_mxfp6_e3m2": ("use std.mx", "mx_bytes(float6_e3m2fn)", _TORCHAO),
    "torchao_mxfp8": ("use std.mx", "mxfp8", _TORCHAO),
    "torchao_mxfp8_edge": ("use std.mx", "mxfp8", _TORCHAO),
    "torchao_mxfp8_swizzled": ("use std.mx", "mx_swizzled(float8_e4m3fn)", _TORCHAO),
    "torchao_nvfp4": ("use std.mx", "nvfp4", _TORCHAO_NVFP4),
    "torchao_nvfp4_swizzled": ("use std.mx", "nvfp4_swizzled", _TORCHAO_NVFP4),
}
NAMES = list(_FILES)


@dataclass(frozen=True)
class Golden:
    """`uses` is the text that brings `format_text` into scope. `expected` is float32, rounded to `exact`."""

    uses: str
    format_text: str
    tensor: QuantizedTensor
    expected: torch.Tensor
    exact: torch.dtype


def folder():
    """The folder of golden files. Skips the test if there is none."""
    path = Path(os.environ.get("GARRISON_GOLDEN_DIR") or Path(__file__).resolve().parents[3] / "shared" / "golden")
    if not path.is_dir():
        pytest.skip(f"no golden files in {path}; set GARRISON_GOLDEN_DIR to their folder")
    return path


def load(name):
    uses, format_text, sources = _FILES[name]
    with safe_open(folder() / f"{name}.safetensors", "pt") as file:
        keys, metadata = file.keys(), file.metadata()
        tensors = {key: file.get_tensor(key) for key in keys}
    if "offset" in sources:
        state = json.loads(bytes(tensors["weight.quant_state.bitsandbytes__nf4"].tolist()))
        tensors["nested_offset"] = torch.tensor(state["nested_offset"])
    fields = {field: tensors[key] for field, key in sources.items()}
    if name.endswith("_swizzled"):
        fields["s"] = fields["s"].flatten()
    format = Format(loads_module(uses).format(format_text))
    tensor = format.bind(fields, (int(metadata["N"]), int(metadata["K"])))
    exact = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[metadata["exact"]]
    return Golden(uses, format_text, tensor, tensors["expected"], exact)
