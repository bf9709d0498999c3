"""Narrow activations, stored or quantized on the fly, and the instructions that they get."""

import pytest
import torch
from support.checking import GPU, USES, cases, check, check_random, kernel_on, linear, moved

import garrison_dsl as gq

# name: activations, weights, the carrier of both
PAIRS = {
    "fp8 by row": ("fp8_row", "fp8_row", "float8_e4m3fn"),
    "fp8 by block": ("fp8_group", "fp8_block", "float8_e4m3fn"),
    "plain fp8": ("float8_e4m3fn", "float8_e4m3fn", "float8_e4m3fn"),
    "e5m2": ("mxfp8_e5m2", "per_tensor(float8_e5m2)", "float8_e5m2"),
    "int8": ("int8_row", "int8_row", "int8"),
    "int8 by group": ("int8_group", "int8_group", "int8"),
    "int8 x int4": ("int8_row", "gptq", "int8"),
    "int8 x fp4": ("int8_row", "mxfp4", "int8"),
    "fp8 x int4": ("fp8_row", "int4_group", "float8_e4m3fn"),
    "fp8 x awq": ("fp8_group", "awq", "float8_e4m3fn"),
    "fp8 x fp4": ("fp8_row", "mxfp4", "float8_e4m3fn"),
    "fp4 x fp8": ("mxfp4", "mxfp8", "float8_e4m3fn"),
    "fp4 x fp4": ("mxfp4", "mxfp4", "float8_e4m3fn"),
    "fp6 x fp6": ("mxfp6_e2m3", "mxfp6_e3m2", "float8_e4m3fn"),
    "nvfp4": ("nvfp4", "nvfp4", "bfloat16"),
    "fp8 x nf4": ("fp8_row", "bnb4", "bfloat16"),
}
SIZES = {"M": 37, "N": 136, "K": 384}


def on_the_fly(x, w):
    body = f"let xq: {x}[m, k] = x[m, k]\n y[m, n] = sum[k](xq[m, k] * w[n, k])"
    return f"{USES}kernel linear(x: bfloat16[M, K], w: {w}[N, K]) -> y: bfloat16[M, N] {{ {body} }}"


def assert_carrier(place, outcome, carrier):
    if place != "cpu":
        instruction = outcome.plan.tensor_cores.instruction
        assert (str(instruction.b_type), str(instruction.a_type)) == (carrier, carrier)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("place", "binades"), cases([11, 12], "all", ["sm90"]))
def test_scales_are_folded_only_where_that_is_exact(place, binades):
    """The rows of an identity read each weight back alone."""
    kernel, spec = kernel_on(place, linear("mxfp4", "float8_e4m3fn", "float32")), gq.loads(USES)
    generator, depth = torch.Generator().manual_seed(0), 224
    scales = torch.randint(120 - binades, 121, (72, depth // 32), generator=generator, dtype=torch.uint8)
    scales[0, :2] = torch.tensor([120, 120 - binades])
    codes = torch.randint(256, (72, depth // 2), generator=generator, dtype=torch.uint8)
    scales[1, 0], codes[1, :16] = 0, 0  # a block of zeros may have any scale
    w = spec.format("mxfp4").bind({"q": codes, "s": scales}, (72, depth))
    outcome = check(kernel, moved({"x": torch.eye(depth).to(torch.float8_e4m3fn), "w": w}, place), ["w"])
    assert torch.equal(outcome.output.cpu().T, w.dequantize())
    assert (outcome.plan.tensor_cores.folds_scales, outcome.plan.tensor_cores.promotion) == ((True, 128), (False, 32))[
        binades > 11
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("place", "pair"), cases(list(PAIRS), ["fp8 by block", "int8", "int8 x int4", "fp8 x int4", "fp4 x fp4"])
)
def test_stored_activations(place, pair):
    x, w, carrier = PAIRS[pair]
    assert_carrier(place, check_random(place, linear(w, x), SIZES), carrier)


@pytest.mark.parametrize(("place", "pair"), cases(list(PAIRS), ["fp8 x fp4", "nvfp4"]))
def test_activations_quantized_on_the_fly(place, pair):
    x, w, carrier = PAIRS[pair]
    assert_carrier(place, check_random(place, on_the_fly(x, w), SIZES), carrier)


@pytest.mark.parametrize("place", [GPU])
@pytest.mark.parametrize("pair", ["fp8 by row", "fp8 by block", "fp8 x int4"])
@pytest.mark.parametrize("signs", ["mixed", "positive"])
def test_long_fp8_sums_keep_their_precision(place, pair, signs):
    """Left in Hopper's short accumulator, a sum of positive products comes out several percent low."""
    x, w, _ = PAIRS[pair]
    text, generator = linear(w, x, "float32"), torch.Generator("cuda").manual_seed(0)
    spec, kernel = gq.loads(text), kernel_on(place, text)
    draw = torch.randn if signs == "mixed" else torch.rand
    inputs = {
        name: spec.format(format).quantize(draw(rows, 28672, device="cuda", generator=generator))
        for name, format, rows in (("x", x, 200), ("w", w, 256))
    }
    outcome = check(kernel, inputs, ["w"], tiling=lambda tilings: next(t for t in tilings if t.split_k == 1))
    assert outcome.comparison.relative_error < 1e-3


@pytest.mark.parametrize("place", ["sm90", GPU])
def test_a_plain_float32_argument_is_not_narrowed(place):
    with pytest.warns(UserWarning, match="'x' is a plain float32 argument"):
        outcome = check_random(place, linear("mxfp4", "float32", "float32"), SIZES)
    assert outcome.comparison.relative_error < 1e-6
