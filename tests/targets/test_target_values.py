"""Each operand pair on each target that no test machine has, emulated and held to the reference."""

import itertools
from dataclasses import replace

import pytest
import torch
from support.checking import GPU, THOROUGH, USES, check, check_random, kernel_on, linear, moved
from targets.paths import FP4, PAIRS, SIZES, UNTRIED, chosen, with_pins

from garrison_dsl.passes.explanation import explain
from garrison_dsl.tensors import random_inputs

QUICK = {
    "sm80": ["fp16"],
    "sm86": ["int8"],
    "sm89": ["fp8 by row"],
    "sm100": ["bf16", "int8", "fp8 by block", "mxfp8 x mxfp4", "mxfp4", "nvfp4"],
    "sm120": ["fp4 x fp4", "fp8 x fp4", "fp4 x fp8", "mxfp6", "mxfp4", "unscaled x mxfp4", "nvfp4"],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("target", "pair"), chosen(itertools.product(UNTRIED, PAIRS), **QUICK))
def test_operand_pair(target, pair):
    x, w = PAIRS[pair]
    assert check_random(target, linear(w, x), SIZES).plan.path == "tensor-core"


STORED = ["fp8 by block", "int8 by group", "fp4 x fp4", "fp8 x fp4", "fp4 x fp8", "mxfp8", "mxfp4", "mxfp8 x mxfp4"]
STORED += ["nvfp4", "unscaled x nvfp4"]


@pytest.mark.parametrize(
    ("target", "case"),
    chosen(
        itertools.product(["sm100", "sm120"], itertools.product(STORED, (384, 416, 448))),
        sm100=[("int8 by group", 384)],
        sm120=[("mxfp8 x mxfp4", 384), ("fp8 by block", 416)],
    ),
)
def test_weights_as_stored(target, case):
    """SM120 copies the scales too, if they lie in whole words: block scales do if a row has a multiple of four."""
    (x, w), k = PAIRS[case[0]], case[1]
    plan = check_random(target, linear(w, x), {**SIZES, "K": k}, prepare=()).plan
    assert [program.name for program in plan.programs] == ["gemm"]
    if target == "sm120" and plan.tensor_cores.instruction.scale and case[0] != "fp4 x fp4":
        assert bool(plan.b_plans[0].scale_words) == (k % (64 if "nvfp4" in w else 128) == 0)
        assert ("cp.async of B's scales" in explain(plan)) != bool(plan.b_plans[0].scale_words)


@pytest.mark.parametrize("place", [*["cpu"] * THOROUGH, GPU])
@pytest.mark.parametrize(("k", "prepare"), [(384, ()), (416, ()), (384, ("w",))])
def test_scales_by_cp_async_on_a_later_gpu(place, k, prepare):
    """SM89's kernel copies float32 scales as SM120's copies block scales, and an H100 can run it."""
    if place == "gpu" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    kernel = kernel_on("sm89", linear("fp8_block", "fp8_group"))
    plan = check(kernel, moved(random_inputs(kernel._ir, {"M": 150, "N": 392, "K": k}), place), prepare).plan
    assert plan.a_plans[0].scales.stored and (prepare or plan.b_plans[0].scale_words)


def with_scales(tensor, change):
    scales = tensor.fields["s"]
    return replace(tensor, fields={**tensor.fields, "s": change(scales.view(torch.uint8).clone()).view(scales.dtype)})


@pytest.mark.filterwarnings("ignore:.*takes a longer decode")
@pytest.mark.parametrize(
    ("target", "name"),
    chosen(itertools.product(["sm100", "sm120"], ["x", "w", "x and w"]), sm100=["x and w"], sm120=["x and w"]),
)
def test_negative_nvfp4_scales(target, name):
    """The instruction's scales have no sign, so the kernel moves it onto the codes. `prepare` picks another path."""
    kernel, generator = kernel_on(target, linear("nvfp4", "nvfp4")), torch.Generator().manual_seed(0)
    inputs = random_inputs(kernel._ir, SIZES)
    for each in name.split(" and "):
        inputs[each] = with_scales(
            inputs[each], lambda s: s ^ torch.randint(2, s.shape, generator=generator).byte() * 128
        )
    outcome = check(kernel, inputs, [] if name == "x and w" else ["w"])
    assert outcome.comparison.relative_error < 0.004
    assert (outcome.plan.tensor_cores.instruction.kind == "mxf4nvf4") == (name != "w")


@pytest.mark.parametrize(("target", "pair"), [("sm100", "mxfp8 x mxfp4"), ("sm120", "mxfp4"), ("sm120", "nvfp4")])
def test_a_nan_scale_spoils_only_its_own_row(target, pair):
    x, w = PAIRS[pair]
    kernel = kernel_on(target, linear(w, x))
    inputs = random_inputs(kernel._ir, SIZES)

    def spoil(scales):
        scales[4, 0] = scales[9, -1] = 255
        return scales

    y = check(kernel, {**inputs, "x": with_scales(inputs["x"], spoil)}, ["w"]).output
    assert y.isnan().any(1).nonzero().flatten().tolist() == [4, 9]


FLAT = "format flat[n, k] { q: float4_e2m1fn[n * 333 + k]; s: float32[n]; decode q * s }\n"
SHIFTED = """kernel f(x: per_row(float4_e2m1fn)[M, K + 1], w: {}[N, K]) -> y: bfloat16[M, N] {{
  y[m, n] = sum[k](x[m, k + 1] * w[n, k]) }}"""
ODD_NIBBLES = {
    "shifted": USES + SHIFTED.format(FP4),
    "shifted, with scaled weights": USES + SHIFTED.format("mxfp4"),
    "flattened": linear("flat", "flat", uses=FLAT),
}


@pytest.mark.parametrize(
    ("target", "name"), chosen(itertools.product(["sm100", "sm120"], ODD_NIBBLES), sm120=list(ODD_NIBBLES)[1:])
)
def test_packed_fp4_at_odd_nibbles(target, name):
    plan = check_random(target, ODD_NIBBLES[name], {**SIZES, "K": 333 if name == "flattened" else 352}).plan
    assert str(plan.tensor_cores.instruction.b_type) == "float4_e2m1fn" and plan.tensor_cores.pre_pass


@pytest.mark.parametrize(
    ("target", "block_k"), chosen(itertools.product(UNTRIED, (32, 64, 128)), sm100=[128], sm120=[32])
)
def test_block_k(target, block_k):
    plan = check_random(target, with_pins(linear("mxfp4", "mxfp8"), block_k=block_k), SIZES).plan
    assert plan.tiling.block_k == block_k


def test_a_short_block_k_keeps_two_fp4_operands_unpacked():
    plan = check_random("sm120", with_pins(linear(*PAIRS["fp4 x fp4"]), block_k=32), SIZES).plan
    assert plan.tensor_cores.instruction.kind == "f8f6f4"
