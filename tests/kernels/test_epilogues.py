"""Element-wise epilogues, several sums, and outputs that are encoded."""

import pytest
from support.checking import USES, cases, check_random

SUM = "sum[k](x[m, k] * w[n, k])"
GATED = "let gate = sum[k](x[m, k] * w[2 * n, k]); let up = sum[k](x[m, k] * w[2 * n + 1, k])"
# name: further arguments, rows of w, the output's type, the body
EPILOGUES = {
    "bias": (", b: bfloat16[N]", "N", "bfloat16", f"y[m, n] = {SUM} + b[n]"),
    "gelu and residual": (
        ", b: float16[N], r: float16[M, N], alpha: float32",
        "N",
        "float16",
        f"y[m, n] = gelu(alpha * {SUM} + b[n]) + r[m, n]",
    ),
    "alpha and beta": (
        ", a: float32[N], b: float32[N], c: bfloat16[M, N]",
        "N",
        "float32",
        f"y[m, n] = a[n] * {SUM} + b[n] * c[m, n]",
    ),
    "clamp and mask": (
        ", last: int32",
        "N",
        "float32",
        f"y[m, n] = where(n <= m + last, clamp({SUM}, -3, 5), tanh({SUM}))",
    ),
    "gated": ("", "2 * N", "bfloat16", f"{GATED}; y[m, n] = silu(gate) * clamp(up, -7, 7)"),
    "gated to mxfp8": ("", "2 * N", "mxfp8", f"{GATED}; y[m, n] = silu(gate) * clamp(up, -7, 7)"),
    **{
        f"to {y}": ("", "N", y, f"y[m, n] = {SUM}")
        for y in ("mxfp4", "fp8_group", "fp8_row", "nvfp4", "q4_0", "mx_swizzled(float8_e4m3fn)")
    },
    **{f"to {y}": ("", "N", y, f"y[m, n] = {SUM} / 8") for y in ("int8", "int4", "float8_e4m3fn", "float6_e3m2fn")},
}
QUICK = ["gelu and residual", "clamp and mask", "gated to mxfp8", "to fp8_row", "to int4"]
SECOND_LAUNCH = ("to fp8_row", "to nvfp4")


@pytest.mark.parametrize(("place", "name"), cases(list(EPILOGUES), QUICK))
def test_epilogue(place, name):
    arguments, rows, output, body = EPILOGUES[name]
    text = f"{USES}kernel f(x: bfloat16[M, K], w: mxfp4[{rows}, K]{arguments}) -> y: {output}[M, N] {{ {body} }}"
    plan = check_random(place, text, {"M": 43, "N": 200, "K": 256}).plan
    if place != "cpu":
        assert plan.path == "tensor-core"
        assert (len(plan.programs) > 1) == (name in SECOND_LAUNCH)


@pytest.mark.parametrize(("place", "name"), cases(["two weights", "low rank", "no sum", "vector"], "all"))
@pytest.mark.filterwarnings("ignore:.*SIMT kernel")
def test_other_shapes_of_kernel(place, name):
    text, prepare = {
        "two weights": (
            "kernel f(x: bfloat16[M, K], w: int4_group[N, K], v: mxfp4[N, K]) -> y: bfloat16[M, N] {"
            "y[m, n] = silu(sum[k](x[m, k] * w[n, k])) * sum[j](x[m, j] * v[n, j]) }",
            ["w", "v"],
        ),
        "low rank": (
            "kernel f(x: bfloat16[M, K], w: bnb4[N, K], u: bfloat16[M, 16], v: bfloat16[N, 16]) -> y: bfloat16[M, N] {"
            "y[m, n] = sum[k](x[m, k] * w[n, k]) + sum[r](u[m, r] * v[n, r]) }",
            ["w", "v"],
        ),
        "no sum": ("kernel f(x: float16[M, K], w: awq[N, K]) -> y: float32[N, K] { y[n, k] = w[n, k] * 2 }", []),
        "vector": (
            "kernel f(x: bfloat16[K], w: mxfp4[N, K]) -> y: float32[N] { y[n] = sum[k](x[k] * w[n, k]) }",
            ["w"],
        ),
    }[name]
    check_random(place, USES + text, {"M": 11, "N": 72, "K": 256}, prepare)
