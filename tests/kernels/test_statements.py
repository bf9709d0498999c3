"""Kernels of several statements and outputs, and reductions that are no GEMM. Torch is the second opinion."""

import gc
import weakref

import pytest
import torch
from support.checking import GPU, THOROUGH, USES, cases, check, kernel_on, moved
from support.command import ROOT
from support.values import normal
from torch.nn import functional

import garrison_dsl as gq
from garrison_dsl.passes.explanation import explain
from garrison_dsl.passes.parts import requests_of
from garrison_dsl.plan.chain import Chain
from garrison_dsl.plan.results import Request
from garrison_dsl.runtime import plans
from garrison_dsl.tensors import random_inputs

BLOCKS = (ROOT / "examples/blocks.gq").read_text()
SIZES = {"M": 5, "T": 5, "K": 256, "I": 128, "E": 3, "J": 2, "N": 72, "R": 16}
WEIGHTS = {"w", "gate", "up", "down"}
EVERYWHERE = ["cpu", "sm90", "metal", GPU]


def inputs_of(kernel, place="cpu", **sizes):
    return moved(random_inputs(kernel._ir, {name: {**SIZES, **sizes}[name] for name in kernel._ir.sizes}), place)


def launches(outcome):
    return [program.stage.template for program in outcome.plan.programs]


def normed(h, gain):
    return functional.rms_norm(h.double(), [h.shape[-1]], gain.double(), 1e-6)


def test_the_reference_of_the_expert_block_is_what_torch_computes():
    kernel, mxfp8 = gq.loads(BLOCKS).kernel("experts"), gq.loads("").format("mxfp8")
    given = inputs_of(kernel)
    gate, up, down = (given[name].dequantize().double()[given["ids"]] for name in ("gate", "up", "down"))
    h = given["x"] + given["skip"]
    xq = mxfp8.quantize(normed(h, given["gain"]).float()).dequantize().double()[:, None, :, None]
    a = mxfp8.quantize((functional.silu(gate @ xq) * (up @ xq)).squeeze(-1).float()).dequantize().double()
    y = ((down @ a[..., None]).squeeze(-1) * (given["p"] * (given["ids"] >= 0))[..., None]).sum(1)
    before_rounding, result = kernel.reference(**given)
    assert torch.equal(before_rounding, given["x"].double() + given["skip"].double()) and (given["ids"] < 0).any()
    torch.testing.assert_close(result, y, rtol=1e-5, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*SIMT")
@pytest.mark.parametrize(
    ("place", "name"), [*cases(["experts", "mlp", "low_rank"], (), ("cpu", "sm90", "metal")), ("sm90", "experts")]
)
def test_a_block(place, name):
    kernel = kernel_on(place, BLOCKS, name)
    given = inputs_of(kernel, place)
    prepared = kernel.prepare(**{key: given[key] for key in WEIGHTS & given.keys()})
    outcome = check(kernel, given, prepared=prepared)
    rest = {key: value for key, value in given.items() if key not in WEIGHTS}
    prepared.check(prepared(**rest), **rest)
    if place in ("sm90", "gpu") and name != "low_rank":
        assert launches(outcome) == ["row_teams", "cuda.gemm", "cuda.gemm", *["map"] * (name == "experts")]
        assert outcome.plan.sorters == ({1: 0} if name == "experts" else {})


TWO_ROUTINGS = """kernel f(x: bfloat16[T, K], ids: int32[T, J], other: int32[T, J], up: int4_group[E, I, K],
                           down: int4_group[{}, K, I]) -> {}y: bfloat16[T, J, K] {{
  let a: bfloat16[t, j, i] = sum[k](x[t, k] * up[ids[t, j], i, k]); {}
  y[s, c, n] = sum[i](a[s, c, i] * down[{}, n, i]) }}"""


@pytest.mark.parametrize(
    ("parts", "is_sorted_once"),
    [
        (("E", "", "", "ids[s, c]"), True),
        (("E", "", "", "other[s, c]"), False),
        (("E + 1", "", "", "ids[s, c]"), False),
        (("E", "ids: int32[T, J], ", "ids[t, j] = other[t, j]", "ids[s, c]"), False),
    ],
)
def test_rows_are_sorted_once_only_if_they_meet_the_same_matrices(parts, is_sorted_once):
    kernel = kernel_on("sm90", USES + TWO_ROUTINGS.format(*parts))
    request = Request(kernel._ir, kernel._emulated, {"K": 128, "I": 128, "E": 3, "J": 2}, {"T": 5}, frozenset(WEIGHTS))
    chain = Chain(kernel._ir, tuple(map(plans.emitted, requests_of(request))))
    assert ("sorted:" in explain(chain)) == is_sorted_once
    assert sum("sorted_rows" in each.key for each in chain.workspace) == 2 - is_sorted_once


@pytest.mark.parametrize(("place", "tokens"), cases([1, 70, 3000], (), ("sm90", "sm80", "sm100")))
def test_a_second_gemm_reads_the_first_ones_sort_whatever_their_tilings(place, tokens):
    kernel = kernel_on(place, USES + TWO_ROUTINGS.format("E", "", "", "ids[s, c]"))
    given = inputs_of(kernel, place, T=tokens, E=40, K=128, I=64)
    outcome = check(kernel, given, prepare=("up", "down"))
    assert outcome.plan.sorters == {1: 0} and (tokens == 1 or (given["ids"] < 0).any())


@pytest.mark.gpu
@pytest.mark.parametrize("place", [GPU])
@pytest.mark.parametrize("tokens", [1, 700])
def test_the_expert_block_at_a_models_size_in_a_graph(place, tokens):
    kernel = kernel_on(place, BLOCKS, "experts")
    sizes = {"T": tokens, "K": 2048, "I": 768, "E": 16, "J": 8}
    given = random_inputs(kernel._ir, sizes, device="cuda")
    prepared = kernel.prepare(**{key: given[key] for key in WEIGHTS & given.keys()})
    wanted = check(kernel, given, prepared=prepared).output
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = prepared(**{key: value for key, value in given.items() if key not in WEIGHTS})
    graph.replay()
    assert all(map(torch.equal, captured, wanted))


def test_the_check_finds_a_fault_in_any_output():
    kernel = gq.loads(BLOCKS).kernel("experts")
    given = inputs_of(kernel)
    prepared = kernel.prepare()
    for number, name in enumerate("hy"):
        outputs = list(prepared(**given))
        outputs[number][3, 7] += outputs[number].abs().mean() / 8
        with pytest.raises(gq.Error, match=rf"in '{name}', 1 of 1280 elements .* \[3, 7\]"):
            prepared.check(tuple(outputs), **given)
    with pytest.raises(gq.Error, match=r"give the tuple \(h, y\)"):
        prepared.check(outputs[0], **given)


def test_the_check_finds_a_fault_in_a_let_tensor():
    right, wrong = (kernel_on("cpu", text, "add_norm") for text in (BLOCKS, BLOCKS.replace("1e-6", "1e-3")))
    given = inputs_of(right)
    with pytest.raises(AssertionError, match="in 'r', 5 of 5 elements"):
        check(right, given, prepared=wrong.prepare())


def test_prepare_lets_go_of_the_codes_of_every_part():
    kernel = kernel_on("sm90", BLOCKS, "experts")
    given = inputs_of(kernel)
    codes = [weakref.ref(given[name].fields["q"]) for name in ("gate", "up", "down")]
    prepared = kernel.prepare(**{name: given.pop(name) for name in ("gate", "up", "down")})
    gc.collect()
    assert not any(each() is not None for each in codes) and prepared.tensors["down"].shape == (3, 256, 128)
    explained = prepared.explain(**given)
    assert "h, r, xq are one launch" in explained and explained.count("tensor-core:") == 2


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize("width", [1000, *([16, 4096, 7168, 20000] if THOROUGH or torch.cuda.is_available() else [])])
def test_an_add_in_place_a_norm_and_a_quantizer_are_one_launch(place, width):
    kernel = kernel_on(place, BLOCKS, "add_norm")
    given = inputs_of(kernel, place, K=width)
    assert launches(check(kernel, given)) == ["row_teams"]
    wanted = given["x"] + given["h"]
    h, y = kernel(**given)
    assert h is given["h"] and torch.equal(h, wanted)
    assert (y.dequantize() - normed(wanted, given["gain"])).norm() < 0.04 * y.dequantize().norm()


def test_a_row_launch_loads_vectors_also_of_what_it_updates():
    kernel = kernel_on("sm90", BLOCKS, "add_norm")
    outcome = check(kernel, inputs_of(kernel, K=2048))
    [program] = outcome.plan.programs
    source = gq.backends.backend_of(kernel._emulated).source(program, kernel._emulated).text
    assert program.threads == 128 and "gq_ld_global_b16" not in source
    assert "gq_ld_global_word(arg_h" in source


UPDATE = "kernel f(x: float32[M, N], h: float32[M, N]) -> h: float32[M, N] { h[m, n] = 2 * h[m, n] + x[m, n] }"


@pytest.mark.parametrize("place", EVERYWHERE)
def test_an_update_in_place_is_applied_once_whatever_the_strides(place):
    kernel = kernel_on(place, UPDATE)
    x, wide = (moved({"": normal(*shape)}, place)[""] for shape in ((3, 13), (3, 26)))
    for h in (wide[:, :13].clone(), wide[:, ::2]):
        wanted, version = 2 * h + x, h._version
        assert kernel(x, h) is h and torch.equal(h, wanted) and h._version > version


def test_what_cannot_be_updated_is_refused():
    kernel, x = gq.loads(UPDATE).kernel(), normal(3, 13)
    for call, words in [
        (lambda: kernel(x, x), "shares memory with 'x'"),
        (lambda: kernel(x, x[:1].clone().expand(3, 13)), "its elements share memory"),
        (lambda: kernel.prepare(h=x), "cannot be prepared"),
        (lambda: kernel.check(x, normal(3, 13), x), "as it was before the call"),
    ]:
        with pytest.raises(gq.Error, match=words):
            call()
    assert torch.equal(x, normal(3, 13))


@pytest.mark.parametrize(("place", "_"), cases([0], "all"))
def test_a_gemm_accumulates_in_place(place, _):
    text = """kernel f(dy: bfloat16[T, N], x: bfloat16[T, K], dw: float32[N, K]) -> dw: float32[N, K] {
      dw[n, k] = dw[n, k] + sum[t](dy[t, n] * x[t, k]) }"""
    kernel = kernel_on(place, text)
    given = inputs_of(kernel, place, T=300, N=21, K=72)
    wanted = given["dw"] + given["dy"].float().T @ given["x"].float()
    check(kernel, given)
    torch.testing.assert_close(kernel(**given), wanted, rtol=1e-4, atol=1e-3)


REDUCTIONS = {
    "softmax": ("exp(x[m, k] - max[j](x[m, j])) / sum[j](exp(x[m, j] - max[i](x[m, i])))", lambda x: x.softmax(1)),
    "centred": ("x[m, k] - mean[i](x[i, k]) - min[j](x[m, j])", lambda x: x - x.mean(0) - x.amin(1, keepdim=True)),
    "nearest": ("argmin[j](abs(x[m, j] - k))", lambda x: (x[:, None] - torch.arange(72)[:, None]).abs().argmin(2)),
    "whole": ("x[m, k] / sum[i](sum[j](abs(x[i, j])))", lambda x: x / x.abs().sum()),
    "pooled": (
        "max[j < 24](x[m, k // 24 * 24 + j]) + sum[b < 7](extract(k, b, 1)) % 2",
        lambda x: (
            x.view(5, 3, 24).amax(2).repeat_interleave(24, 1) + torch.tensor([k.bit_count() % 2 for k in range(72)])
        ),
    ),
}


@pytest.mark.parametrize(
    ("place", "name"), [*cases([*REDUCTIONS], "all", ["cpu"]), ("sm90", "softmax"), ("metal", "centred")]
)
def test_reductions(place, name):
    value, in_torch = REDUCTIONS[name]
    kernel = kernel_on(place, f"kernel f(x: float32[M, K]) -> y: float32[M, K] {{ y[m, k] = {value} }}")
    x = normal(5, 72) * 9
    torch.testing.assert_close(check(kernel, moved({"x": x}, place)).output.cpu(), in_torch(x).float())


def test_argmin_takes_the_lowest_index_and_counts_nan_as_infinity():
    kernel = gq.loads("kernel f(x: float32[M, K]) -> y: int32[M] { y[m] = argmin[k](x[m, k]) }").kernel()
    x = torch.tensor([[3, 1, 1, 2], [torch.nan, 5, 4, torch.nan], [torch.nan, torch.inf, torch.nan, torch.inf]])
    assert kernel(x).tolist() == kernel.reference(x).tolist() == [1, 2, 0]
    with pytest.raises(gq.Error, match="2 of 3 elements"):
        kernel.check(torch.tensor([2, 1, 0], dtype=torch.int32), x)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("let t: float32[m, k] = x[m, k]; y[m, k] = t[0, k]", "it reads other rows of 't'"),
        ("let t: mxfp8[m, k] = x[m, k]; y[m, k] = t[m, k]", "it reads 't', which costs too much"),
        ("let t: float32[k, m] = x[m, k]; y[m, k] = t[k, m]", "it follows 't'"),
    ],
)
def test_explain_says_why_statements_are_apart(body, words):
    kernel = kernel_on("sm90", f"{USES}kernel f(x: float32[4, 64]) -> y: float32[4, 64] {{ {body} }}")
    assert f"y starts a new launch: {words}" in kernel.explain(normal(4, 64))


def test_an_output_is_computed_even_if_a_later_one_is_empty():
    text = """kernel f(x: float32[M, K], z: float32[T, K], w: float32[N, K]) -> y: float32[T, N], h: float32[M, K] {
      h[m, k] = 2 * x[m, k]
      y[t, n] = sum[k](z[t, k] * w[n, k]) }"""
    kernel, x = gq.loads(text).kernel(), normal(2, 8)
    for rows, columns in [(0, 4), (3, 0)]:
        y, h = kernel(x, normal(rows, 8), normal(columns, 8))
        assert y.shape == (rows, columns) and torch.equal(h, 2 * x)


GEMMS = {
    "constant weights": (
        "let h: int8[i < 24, j < 64] = 1 - 2 * extract(xor(i, j), 2, 1)\n"
        "kernel f(x: bfloat16[M, 64]) -> y: float32[M, 24] { y[m, n] = sum[k](x[m, k] * h[n, k]) }"
    ),
    "reductions in its operands and its epilogue": """
      kernel f(x: bfloat16[M, 64, 20], w: bfloat16[N, 64, 20]) -> y: bfloat16[M, N] {
        y[m, n] = sum[k](max[j](x[m, k, j]) * sum[j](w[n, k, j])) + min[j](x[m, 0, j] * w[n, 0, j]) }""",
}


@pytest.mark.filterwarnings("ignore:.*SIMT")
@pytest.mark.parametrize(("place", "name"), cases([*GEMMS], "all", ["sm90"]))
def test_a_gemm_with(place, name):
    kernel = kernel_on(place, GEMMS[name])
    given = inputs_of(kernel, place, N=24)
    check(kernel, given, prepared=kernel.prepare(**{key: given[key] for key in WEIGHTS & given.keys()}))
