"""Which of the two kernels is taken, pins, and the command."""

import re

import pytest
from support.checking import THOROUGH, USES, check_random, kernel_on
from support.command import LINEAR, printed, refusal

import garrison_dsl as gq
from garrison_dsl.backends import METAL
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.plan.float32 import is_gemv, simdgroup_floats
from garrison_dsl.tensors import random_inputs

FORWARD = "(x: bfloat16[M, K], w: mxfp4[N, K]) -> y: float32[M, N] {\n y[m, n] = sum[k](x[m, k] * w[n, k])"
GRADIENT = "(x: bfloat16[M, N], w: mxfp4[N, K]) -> y: float32[M, K] {\n y[m, k] = sum[n](x[m, n] * w[n, k])"
SIZES = {"M": 19, "N": 72, "K": 160}
PINS = [
    {"block_m": 24, "block_n": 40, "block_k": 24, "threads": 96},
    {"block_m": 1, "block_n": 16, "block_k": 96, "threads": 32},
    {"block_m": 64, "block_n": 64, "threads": 256, "stages": 1, "split_k": 1},
    {"block_m": 8, "block_n": 8, "block_k": 64, "threads": 32},
    {"block_m": 7, "block_n": 32, "threads": 1024},
]


def pinned(pins, kernel=FORWARD):
    return (
        f"{USES}kernel f{kernel}\n on metal {{ {'; '.join(f'{name} = {value}' for name, value in pins.items())} }} }}"
    )


def explained(text, **sizes):
    kernel = kernel_on("metal", text)
    return kernel.explain(**random_inputs(kernel._ir, {**SIZES, **sizes}))


@pytest.mark.parametrize("kernel", [FORWARD, GRADIENT], ids=["forward", "gradient"])
@pytest.mark.parametrize("pins", PINS if THOROUGH else PINS[:2], ids=str)
def test_pins_are_met(pins, kernel):
    plan = check_random("metal", pinned(pins, kernel), SIZES, prepare=()).plan
    assert {name: getattr(plan.tiling, name) for name in pins} == pins
    if not is_gemv(plan.tiling):
        declared = f"threadgroup float tiles[{simdgroup_floats(plan.tiling) + 4}];"  # TileLang pads it by 16 bytes
        assert declared in METAL.source(plan.programs[0], TARGETS["metal"]).text


@pytest.mark.parametrize(
    ("pins", "blamed", "why"),
    [
        ({"block_m": 12}, "block_m", "a multiple of 8"),
        ({"threads": 128, "block_k": 20}, "block_k", "a multiple of 8"),
        ({"block_m": 32, "block_k": 72, "block_n": 32}, "block_k", "at most 64"),
        ({"block_m": 64, "block_n": 256}, "block_n", "shared memory: needs 65552 bytes, and a threadgroup has 32768"),
        ({"block_m": 2, "block_k": 48}, "block_k", "32 lanes divide"),
        ({"block_m": 4, "block_n": 64}, "block_n", "64 outputs"),
        ({"block_m": 1, "block_k": 1024}, "block_k", "registers"),
        ({"block_m": 64, "threads": 32}, "threads", "registers"),
        ({"threads": 48}, "threads", "whole simdgroups"),
        ({"threads": 96}, "threads", "evenly"),
        ({"block_m": 32, "stages": 2}, "stages", "needs stages = 1"),
        ({"split_k": 2}, "split_k", "needs split_k = 1"),
    ],
    ids=str,
)
def test_a_pin_that_cannot_be_met_is_an_error_at_its_place(pins, blamed, why):
    with pytest.raises(gq.Error, match=why) as caught:
        explained(pinned(pins))
    span = caught.value.diagnostics[0].span
    assert span.line_text[: span.column - 1].endswith(f"{blamed} = ")


def test_a_tile_over_the_budget_is_dropped_with_its_reason():
    text = explained(pinned({"block_k": 256}), M=100)
    assert "simd_sum" in text and "shared memory: needs 99856 bytes, and a threadgroup has 32768" in text


@pytest.mark.parametrize(
    ("matrix", "more", "rows", "words"),
    [
        ("0", "", 8, "GEMV: .*8 rows meet"),
        ("0", "", 9, "GEMM: .*9 rows meet"),
        ("ids[m]", ", ids: int32[M]", 500, "GEMV: .*one row meets"),
        ("segment(offsets, m)", ", offsets: int32[E + 1]", 32, "GEMV: .*8 rows meet"),
        ("segment(offsets, m)", ", offsets: int32[E + 1]", 33, "GEMM: .*9 rows meet"),
    ],
)
def test_the_rows_that_meet_one_matrix_decide(matrix, more, rows, words):
    text = f"""{USES}kernel f(x: bfloat16[M, K], w: mxfp4[E, N, K]{more}) -> y: float32[M, N] {{
      y[m, n] = sum[k](x[m, k] * w[{matrix}, n, k]) }}"""
    assert re.search(f"instruction: {words}", explained(text, M=rows, E=4), re.DOTALL)


def test_the_command_emulates_metal():
    out = printed("run", LINEAR, "--target", "metal", "--emulate", "--dims", "M=3,N=40,K=64")
    assert "on metal, emulated" in out and "are within the error bound" in out


def test_the_command_says_when_there_is_no_apple_gpu(monkeypatch):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    message = refusal("run", LINEAR, "--target", "metal")
    assert "needs an Apple GPU" in message and "--emulate" in message
