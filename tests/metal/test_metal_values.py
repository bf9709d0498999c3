"""Generated Metal source, run by the emulator and held to the reference."""

import pytest
import torch
from support import golden
from support.checking import THOROUGH, USES, check, check_random, kernel_on, linear
from support.random_specs import draw, seeds

from garrison_dsl.language import library
from garrison_dsl.passes.schedule import metal as metal_schedule
from garrison_dsl.plan.float32 import is_gemv
from garrison_dsl.tensors import random_inputs

SUM = "sum[k](x[m, k] * w[n, k])"
GRADIENT = "kernel f(dy: bfloat16[M, N], w: {}[N, K]) -> dx: bfloat16[M, K] {{ dx[m, k] = sum[n](dy[m, n] * w[n, k]) }}"
KERNELS = {
    "nf4": linear("bnb4", uses=""),
    "nf4 gradient": GRADIENT.format("bnb4"),
    "fp8 rows": """kernel f(x: bfloat16[M, K], w: fp8_row[N, K], b: float16[N]) -> y: float16[M, N] {
      let a: fp8_row[m, k] = x[m, k]
      y[m, n] = sum[k](a[m, k] * w[n, k]) + b[n] }""",
    "gated to mxfp8": """kernel f(x: bfloat16[M, K], w: mxfp4[2 * N, K]) -> y: mxfp8[M, N] {
      y[m, n] = silu(sum[k](x[m, k] * w[2 * n, k])) * sum[k](x[m, k] * w[2 * n + 1, k]) }""",
    "ragged and gathered": """kernel f(x: bfloat16[T, K], token: int32[M], offsets: int32[E + 1], w: fp8_block[E, N, K])
      -> y: bfloat16[M, N] { y[m, n] = sum[k](x[token[m], k] * w[segment(offsets, m), n, k]) }""",
    "gathered": """kernel f(x: float16[M, K], ids: int64[M, 2], w: mlx[E, N, K]) -> y: float16[M, 2, N] {
      y[m, j, n] = sum[k](x[m, k] * w[ids[m, j], n, k]) }""",
    "batched": """kernel f(x: bfloat16[E, M, K], w: nvfp4[E, N, K]) -> y: float32[E, M, N] {
      y[e, m, n] = sum[k](x[e, m, k] * w[e, n, k]) }""",
    "ragged gradient": """kernel f(dy: bfloat16[M, N], offsets: int32[E + 1], w: int4_group[E, N, K])
      -> dx: bfloat16[M, K] { dx[m, k] = sum[n](dy[m, n] * w[segment(offsets, m), n, k]) }""",
    "low rank": f"""kernel f(x: bfloat16[M, K], w: awq[N, K], u: float32[M, 5], v: float32[N, 5]) -> y: float32[M, N] {{
      y[m, n] = gelu({SUM}) + sum[r](u[m, r] * v[n, r]) }}""",
    "vector": "kernel f(x: bfloat16[K], w: q4_k[N, K]) -> y: float32[N] { y[n] = sum[k](x[k] * w[n, k]) }",
}
QUICK = ["nf4", "nf4 gradient", "fp8 rows", "gated to mxfp8", "ragged and gathered", "gathered", "batched"]
SEEDS = seeds(40 if THOROUGH else 2)
FORMATS = [entry.name for entry in library() if entry.is_format and entry.instantiable]


@pytest.fixture(params=["gemv", "gemm"])
def is_taken(request, monkeypatch):
    """Makes one kernel take every size, and tells whether a plan has it."""
    monkeypatch.setattr(metal_schedule, "MOST_GEMV_ROWS", 2**31 if request.param == "gemv" else -1)
    return lambda plan: is_gemv(plan.tiling) == (request.param == "gemv")


@pytest.mark.parametrize("name", KERNELS if THOROUGH else QUICK)
def test_kernel(name, is_taken):
    plan = check_random("metal", USES + KERNELS[name], {"M": 37, "N": 72, "K": 256, "T": 9, "E": 3}, prepare=()).plan
    assert plan.path == "metal" and is_taken(plan)


def test_one_kernel_serves_every_m_with_two_programs():
    kernel, programs = kernel_on("metal", linear("bnb4")), set()
    for rows in (0, 1, 3, 8, 9, 32, 33, 70):
        outcome = check(kernel, random_inputs(kernel._ir, {"M": rows, "N": 72, "K": 256}))
        assert outcome.output.shape == (rows, 72) and is_gemv(outcome.plan.tiling) == (rows <= 8)
        programs.update(outcome.plan.programs)
    assert len(programs) == 2


@pytest.mark.parametrize(
    ("text", "columns", "depth"),
    [(linear("int4_group", "float16", "float32"), 67, 139), (USES + GRADIENT.format("int8_group"), 13, 141)]
    + [(linear("mxfp4"), 1, 1), (linear("fp8_row"), 8, 0), (USES + GRADIENT.format("mxfp4"), 1, 5)] * THOROUGH,
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_sizes_that_no_tile_or_run_divides(text, columns, depth, is_taken):
    kernel = kernel_on("metal", text)
    assert is_taken(check(kernel, random_inputs(kernel._ir, {"M": 5, "N": columns, "K": depth})).plan)


def test_ids_and_offsets_out_of_range_give_zero_and_read_nothing(is_taken):
    kernel = kernel_on("metal", USES + KERNELS["ragged and gathered"])
    inputs = random_inputs(kernel._ir, {"M": 6, "N": 72, "K": 256, "T": 9, "E": 3})
    inputs["offsets"] = torch.tensor([1, 1, 3, 5], dtype=torch.int32)
    inputs["token"] = torch.tensor([0, 8, -1, 9, 2, 2], dtype=torch.int32)
    assert check(kernel, inputs).output.any(-1).tolist() == [False, True, False, False, True, False]


def test_a_long_sum_that_always_rounds_down_keeps_the_bound(is_taken):
    """Added one after another, every product but the first would be lost."""
    kernel, depth = kernel_on("metal", linear("float32", "float32", "float32")), 8192
    x = torch.full((1, depth), 0.99 * 2.0**-24).index_fill(1, torch.tensor(0), 1.0)
    assert check(kernel, {"x": x, "w": torch.ones(1, depth)}).output.item() > 1 + 0.8 * depth * 2.0**-24


def test_nan_and_infinity_stay_in_their_rows(is_taken):
    kernel = kernel_on("metal", linear("bnb4"))
    inputs = random_inputs(kernel._ir, {"M": 4, "N": 72, "K": 256})
    inputs["x"][1, 7], inputs["x"][2, 200] = torch.nan, torch.inf
    assert check(kernel, inputs).output.isfinite().any(-1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("name", golden.NAMES if THOROUGH else ["bnb_nf4", "torchao_fp8_perrow", "gptq_int4_actorder"])
def test_golden_weights(name, is_taken):
    layer = golden.load(name)
    kernel, depth = kernel_on("metal", linear(layer.format_text, y="float32", uses=layer.uses)), layer.tensor.shape[-1]
    if "edge" not in name:
        x = torch.randn(5, depth, generator=torch.Generator().manual_seed(0)).bfloat16()
        assert check(kernel, {"x": x, "w": layer.tensor}).comparison.relative_error < 1e-5

    # Each row of the identity picks out one column of the weights, to compare with the library's own values.
    columns, expected = torch.arange(0, depth, depth // 19)[:19], layer.expected
    picked, usable = kernel(torch.eye(depth).bfloat16()[columns], layer.tensor).T, (expected.abs() < 3e38).all(1)
    size = expected.abs().amax(1, keepdim=True) * ("mlx" in name or name[-2:] in ("_1", "_k")) + expected.abs()
    flushed = 2.0**-110  # a subnormal scale counts as zero
    assert usable.any() and ((picked - expected[:, columns]).abs() <= size[:, columns] / 64 + flushed)[usable].all()
    assert not picked[expected.isnan().any(1)].isfinite().any()


def test_a_subnormal_scale_counts_as_zero():
    kernel = kernel_on("metal", linear("mxfp8", y="float32"))
    inputs = random_inputs(kernel._ir, {"M": 2, "N": 8, "K": 64})
    inputs["w"].fields["s"].view(torch.uint8)[3] = 0
    assert not check(kernel, inputs).output[:, 3].any()


@pytest.mark.parametrize("name", FORMATS if THOROUGH else ["q6_k"])
def test_library_format(name, is_taken):
    text = linear(name, uses=USES + "use std.ct; use std.bitnet")
    assert is_taken(check_random("metal", text, {"M": 5, "N": 136, "K": 256}, prepare=()).plan)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_kernel(seed, is_taken):
    case = draw(seed)
    kernel = kernel_on("metal", case.text)
    plan = check(kernel, random_inputs(kernel._ir, case.sizes, seed)).plan
    assert is_taken(plan) or not plan.gemms
