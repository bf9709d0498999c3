"""The bound must hold for honest results, and must not hold for wrong ones."""

import math

import pytest
import torch
from support.values import as_output, format_of, kernel_of, normal

from garrison_dsl.errors import Error
from garrison_dsl.ir.expr import REAL_FUNCTIONS
from garrison_dsl.reference import Precision, compare, reference
from garrison_dsl.tensors import bind_arguments, random_inputs

FLOAT32, HALF = Precision(2**-19), Precision(2**-10, 2**-25)
OUTPUTS = "float32 float16 bfloat16 float8_e4m3fn int8 float4_e2m1fn nf4 mxfp8 mxfp4 nvfp4 fp8_row awq(32) q4_0 q5_1"
OUTPUTS = OUTPUTS.split()


def linear(output="float32", epilogue="s", weight="mlx(4, 32)", factor="x[m, k]", let=""):
    kernel = kernel_of(f"""kernel f(x: float16[M, K], w: {weight}[N, K]) -> y: {output}[M, N] {{
      {let}
      let s = sum[k]({factor} * w[n, k]) / 8
      y[m, n] = {epilogue}
    }}""")
    inputs = random_inputs(kernel, {"M": 24, "N": 70, "K": 130})
    return kernel, bind_arguments(kernel, [], inputs), inputs["x"].float(), inputs["w"].dequantize()


@pytest.mark.parametrize("output", OUTPUTS)
def test_honest_results_pass_and_wrong_ones_fail(output):
    kernel, bound, x, w = linear(output)

    def check(values, precision=HALF):
        return compare(kernel, bound, as_output(kernel, values), precision)

    honest = x @ w.half().float().T / 8
    assert check(honest).ok and check(x @ w.T / 8, FLOAT32).ok
    assert not check(x[:, :128] @ w[:, :128].T / 8).ok, "a dropped tail of K"
    scaled = w.clone()
    scaled[3, 32:64] *= 2
    assert not check(x @ scaled.T / 8).ok, "one wrong scale"
    honest[5, 9] = -2 * honest[5, 9].sign()
    assert not check(honest).ok, "one wrong element"


def test_the_report_names_the_first_bad_element():
    kernel, bound, _, _ = linear()
    exact = reference(kernel, bound)
    wrong = exact.float()
    assert str(compare(kernel, bound, wrong, FLOAT32)).startswith("all 1680 elements are within")
    wrong[4, 7] += 0.5
    wrong[9, 1] -= 0.001
    result = compare(kernel, bound, wrong, FLOAT32)
    assert (result.mismatches, result.first.coordinate, result.first.expected) == (2, (4, 7), exact[4, 7])
    assert result.max_error == pytest.approx(0.5, 1e-4)
    assert result.worst == pytest.approx(0.5 / result.first.bound, 1e-4)
    assert result.relative_error == pytest.approx(0.5 / float(exact.norm()), 1e-4)
    assert "the first is [4, 7]" in str(result)


def test_a_coarser_precision_than_claimed_fails():
    kernel, bound, x, w = linear()
    assert not compare(kernel, bound, x @ w.half().float().T / 8, FLOAT32).ok


@pytest.mark.parametrize("factor", [0.5, 4])
def test_a_quantized_output_may_not_choose_other_scales(factor):
    kernel, bound, x, w = linear("int8_row")
    values = x @ w.T / 8
    scales = values.abs().amax(1) / 127 * factor
    fields = {"q": (values / scales[:, None]).round().clamp(-128, 127).char(), "s": scales}
    assert not compare(kernel, bound, format_of("int8_row").bind(fields, values.shape), FLOAT32).ok


EPILOGUES = [f"{name}(s)" for name in REAL_FUNCTIONS if name not in ("log", "sqrt")] + [
    "log(abs(s)) + sqrt(relu(s))",
    "sqrt(s)",
    "1 / s",
    "where(s > 0.5, s, -3 * s)",
    "where(floor(s) == 1, 5, s) + (round(s) != 0)",
    "exponent(s) + int4(4 * s) % 3 + extract(int8(s), 0, 2)",
    "bitcast(float4_e2m1fn, uint4(s)) - float8_e5m2(s)",
    "clamp(s, -1, 1) * min(s, 2) / max(s, 0.1)",
    "1 / (1 + exp(-90 * s))",
]


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_the_bound_follows_any_epilogue(epilogue):
    kernel, bound, x, _ = linear(epilogue=epilogue)
    precision = Precision(2**-10)

    def result_for(x):
        return reference(kernel, bind_arguments(kernel, [x.half(), bound.values["w"]], {})).float()

    # One float16 ulp in each factor is within the precision, and crosses many of the jumps.
    nudged = x * (1 + 2**-11 * normal(*x.shape).sign())
    assert not torch.equal(nudged.half().float(), x)
    assert compare(kernel, bound, result_for(nudged), precision).ok
    assert compare(kernel, bound, result_for(x.flip(0)), precision).mismatches > 100


def test_cancellation_in_a_decode_widens_the_bound():
    kernel, _, _, _ = linear()
    format = format_of("mlx(4, 32)")
    scales, biases = torch.full((1, 1), 100.1).half(), torch.full((1, 1), -1502.0).half()
    codes = torch.full((1, 4), -1, dtype=torch.int32).view(torch.uint32)
    w = format.bind({"weight": codes, "scales": scales, "biases": biases}, (1, 32))
    bound = bind_arguments(kernel, [torch.ones(1, 32).half(), w], {})
    in_half = (15 * scales + biases).float() * 32 / 8
    assert in_half != reference(kernel, bound) and not compare(kernel, bound, in_half, HALF).is_wrong


def test_underflow_is_allowed_only_if_declared():
    kernel, bound, x, w = linear(weight="fp8_row")
    tiny = format_of("fp8_row").quantize(w * 1e-7)
    bound = bind_arguments(kernel, [x.half(), tiny], {})
    result = x @ tiny.dequantize().half().float().T / 8
    assert compare(kernel, bound, result, HALF).ok and not compare(kernel, bound, result, Precision(HALF.relative)).ok


def test_a_jump_inside_a_factor_or_a_let_may_go_either_way():
    kernel, bound, x, w = linear(factor="floor(x[m, k] * 0.1 * 80)")
    assert compare(kernel, bound, (x * 8 - 1e-7).floor() @ w.T / 8, FLOAT32).ok
    assert not compare(kernel, bound, (x * 8).round() @ w.T / 8, FLOAT32).ok
    kernel, bound, x, w = linear(let="let t: int8[m, k] = x[m, k] * 0.1 * 80", factor="t[m, k]")
    assert compare(kernel, bound, (x * 8 + 0.5).floor() @ w.T / 8, FLOAT32).ok
    assert not compare(kernel, bound, (x * 8).floor() @ w.T / 8, FLOAT32).ok


@pytest.mark.parametrize("output", ["float16", "float8_e4m3fn", "fp8_row"])
def test_what_is_not_finite_must_match(output):
    kernel, bound, x, w = linear(output)
    clean = x @ w.T / 8
    x[2, 5] = math.nan
    poisoned = bind_arguments(kernel, [x.half(), bound.values["w"]], {})
    dirty = as_output(kernel, x @ w.T / 8)
    assert compare(kernel, poisoned, dirty, HALF).ok
    assert compare(kernel, poisoned, as_output(kernel, clean), HALF).mismatches == 70
    assert compare(kernel, bound, dirty, HALF).mismatches == 70


def test_only_wide_floats_overflow():
    kernel, bound, x, w = linear("float16", "30000 * s")
    values = 30000 * x @ w.T / 8
    assert values.half().isinf().any() and compare(kernel, bound, values.half(), FLOAT32).ok
    assert not compare(kernel, bound, values.clamp(-65504, 65504).half(), FLOAT32).ok
    kernel, bound, _, _ = linear("float8_e5m2", "30000 * s")
    assert compare(kernel, bound, as_output(kernel, values), FLOAT32).ok
    assert not compare(kernel, bound, values.to(torch.float8_e5m2), FLOAT32).ok


def test_an_output_of_the_wrong_kind_is_an_error():
    kernel, bound, _, _ = linear("float16")
    with pytest.raises(Error, match=r"must be float16\[24, 70\], but it is float32\[24, 70\]"):
        compare(kernel, bound, torch.zeros(24, 70), HALF)
