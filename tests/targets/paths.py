"""Operand pairs, and the instruction that each must get on each target."""

import pytest
from support.checking import THOROUGH

FP4, E2M3, E3M2 = "per_row(float4_e2m1fn)", "per_row(float6_e2m3fn)", "per_row(float6_e3m2fn)"
UNTRIED = ("sm80", "sm86", "sm89", "sm100", "sm120")

# name: activations, weights
PAIRS = {
    "bf16": ("bfloat16", "mxfp4"),
    "fp16": ("float16", "gptq"),
    "int8": ("int8_row", "int8_row"),
    "int8 by group": ("int8_group", "int8_group"),
    "fp8 by row": ("fp8_row", "fp8_row"),
    "fp8 by block": ("fp8_group", "fp8_block"),
    "e4m3 x e5m2": ("fp8_row", "per_row(float8_e5m2)"),
    "fp4 x fp4": (FP4, FP4),
    "fp8 x fp4": ("fp8_row", FP4),
    "fp4 x fp8": (FP4, "fp8_row"),
    "fp6 x fp6": (E2M3, E3M2),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "mxfp6": ("mxfp6_e3m2", "mxfp6_e2m3"),
    "mxfp8 x mxfp4": ("mxfp8_e5m2", "mxfp4"),
    "mxfp4 x mxfp8": ("mxfp4", "mxfp8"),
    "unscaled x mxfp4": ("fp8_row", "mxfp4"),
    "mxfp4 x unscaled": ("mxfp4", FP4),
    "nvfp4": ("nvfp4", "nvfp4"),
    "unscaled x nvfp4": (FP4, "nvfp4_swizzled"),
}

# Opcodes in SASS. They name the weights' type first.
_BF16 = "HMMA.16816.F32.BF16"
_EVERYWHERE = {"bf16": _BF16, "fp16": "HMMA.16816.F32", **dict.fromkeys(["int8", "int8 by group"], "IMMA.16832.S8.S8")}
_FP8 = {
    **dict.fromkeys(["fp8 by row", "fp8 by block"], "QMMA.16832.F32.E4M3.E4M3"),
    "e4m3 x e5m2": "QMMA.16832.F32.E5M2.E4M3",
}
_AMPERE = {**_EVERYWHERE, "fp8 by block": _BF16, "mxfp4": "IMMA.16832.S8.S8", "nvfp4": _BF16}
OPCODES = {
    "sm80": _AMPERE,
    "sm86": _AMPERE,
    "sm89": {
        **_EVERYWHERE,
        **_FP8,
        "mxfp8": "QMMA.16832.F32.E4M3.E4M3",
        "nvfp4": _BF16,
        "fp4 x fp4": "IMMA.16832.S8.S8",
    },
    "sm100": {
        **dict.fromkeys(PAIRS, "UTCQMMA"),
        **dict.fromkeys(["bf16", "fp16"], "UTCHMMA"),
        **dict.fromkeys(["fp4 x fp4", "mxfp4", "mxfp4 x unscaled"], "UTCOMMA"),
        **dict.fromkeys(["nvfp4", "unscaled x nvfp4"], "UTCOMMA.4X"),
        **dict.fromkeys(["int8", "int8 by group"], "UTCIMMA"),
    },
    "sm120": {
        **_EVERYWHERE,
        **_FP8,
        "fp4 x fp4": "OMMA.SF.16864.F32.E2M1.E2M1.E8",
        "fp8 x fp4": "QMMA.16832.F32.E2M1.E4M3",
        "fp4 x fp8": "QMMA.16832.F32.E4M3.E2M1",
        "fp6 x fp6": "QMMA.16832.F32.E3M2.E2M3",
        "mxfp8": "QMMA.SF.16832.F32.E4M3.E4M3.E8",
        "mxfp4": "OMMA.SF.16864.F32.E2M1.E2M1.E8",
        "mxfp6": "QMMA.SF.16832.F32.E2M3.E3M2.E8",
        "mxfp8 x mxfp4": "QMMA.SF.16832.F32.E2M1.E5M2.E8",
        "mxfp4 x mxfp8": "QMMA.SF.16832.F32.E4M3.E2M1.E8",
        "unscaled x mxfp4": "QMMA.SF.16832.F32.E2M1.E4M3.E8",
        "mxfp4 x unscaled": "OMMA.SF.16864.F32.E2M1.E2M1.E8",
        **dict.fromkeys(["nvfp4", "unscaled x nvfp4"], "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"),
    },
}

# Ragged in all three: the last step of the sum holds one block of MX.
SIZES = {"M": 37, "N": 136, "K": 416}


def chosen(everything, **quick):
    """All of these (target, name) pairs with GARRISON_THOROUGH; otherwise the names listed for each target."""
    everything, few = list(everything), [(target, name) for target, names in quick.items() for name in names]
    assert set(few) <= set(everything)
    return [pytest.param(*each, id="-".join(map(str, each))) for each in (everything if THOROUGH else few)]


def with_pins(text, **pins):
    settings = "; ".join(f"{name} = {value}" for name, value in pins.items())
    return f"{text.rstrip().removesuffix('}')}\n on cuda {{ {settings} }} }}"
