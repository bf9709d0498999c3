"""Before SM90, in a call of one row, the statements before a GEMM are its prologue."""

import pytest
from support.checking import THOROUGH, USES, cases, check, kernel_on, moved
from support.values import raw_bytes

from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.plan.chain import Chain
from garrison_dsl.plan.results import Request
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.kernel import Kernel
from garrison_dsl.runtime.launch import Step
from garrison_dsl.tensors import random_inputs

NORM = "let r: float32[m] = 1 / sqrt(mean[k](x[m, k] * x[m, k]) + 1e-6)"
HEAD = "kernel f(x: bfloat16[M, K], gain: float32[K], shift: float32, w: {}[N, K]) -> y: bfloat16[M, N] {{"
TAIL = "y[m, n] = sum[k](a[m, k] * w[n, k]) }"
SPECS = {
    "a norm and a row's scale": ("fp8_row", 1024, f"{NORM}; let a: fp8_row[m, k] = x[m, k] * r[m] * gain[k]"),
    "a norm": ("int4_group", 4096, f"{NORM}; let a: bfloat16[m, k] = x[m, k] * r[m] * gain[k]"),
    "groups": ("fp8_block", 7168, "let a: fp8_group[m, k] = x[m, k]"),
    "a long row": ("int4_group", 20480, "let a: int8_row[m, k] = x[m, k]"),
    "a short row": ("mxfp4", 64, "let a: mxfp8[m, k] = x[m, k]"),
    "a product and a sum": ("int8_row", 1040, "let a: int8_row[m, k] = x[m, k] * gain[k] + shift"),
}
ROUTED = """kernel f(x: bfloat16[M, K], ids: int32[M, J], w: int8_group[E, N, K])
    -> a: int8_group[M, K], y: bfloat16[M, J, N] {
  a[m, k] = x[m, k]
  y[m, j, n] = sum[k](a[m, k] * w[ids[m, j], n, k]) }"""
PLACES = ("sm89", "sm80") if THOROUGH else ("sm89",)


@pytest.fixture
def launched(monkeypatch):
    """For each launch of a plan, whether it had any CTAs."""
    ran, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda self, values: ran.append(bool(self._function)) or call(self, values))
    return ran


def skip_unless_it_suits(outcome):
    plan = Chain.of(outcome.plan).main
    if plan.request.target.name == "sm80" and plan.tensor_cores.pre_pass:
        pytest.skip("SM80 copies FP8 activations first")


def kernel_before_sm90(place, text):
    """A GPU runs SM80's code."""
    kernel = kernel_on(place, text)
    return Kernel(kernel._ir, TARGETS["sm80"]) if place == "gpu" else kernel


def spec_of(name):
    weights, _, statements = SPECS[name]
    return f"{USES}{HEAD.format(weights)} {statements}; {TAIL}"


@pytest.mark.parametrize(("place", "name"), cases([*SPECS], ["a norm and a row's scale"], PLACES))
def test_one_row_takes_one_launch_and_two_take_two(place, name, launched):
    kernel = kernel_before_sm90(place, spec_of(name))
    given = moved(random_inputs(kernel._ir, {"M": 2, "N": 200, "K": SPECS[name][1]}), place)
    prepared, first = kernel.prepare(w=given["w"]), given | {"x": given["x"][:1]}
    calls = [(first, [False, True]), (given, [True, True])]
    for inputs, wanted in calls if THOROUGH or place == "gpu" else calls[:1]:
        launched.clear()
        skip_unless_it_suits(check(kernel, inputs, prepared=prepared))
        explained = prepared.explain(*(inputs[key] for key in prepared._open))
        assert (launched[-2:] if place == "gpu" else launched) == wanted  # a GPU first checks SM80's code
        assert ("prologue:" in explained) == ("launches:    gemm" in explained) == (not wanted[0])


@pytest.mark.parametrize(("place", "_"), cases([0], (), PLACES))
def test_the_prologue_of_experts_stores_the_codes_that_a_launch_would(place, _, launched):
    kernel = kernel_before_sm90(place, USES + ROUTED)
    given = moved(random_inputs(kernel._ir, {"M": 1, "J": 3, "E": 4, "N": 128, "K": 512}), place)
    prepared = kernel.prepare(w=given["w"])
    skip_unless_it_suits(outcome := check(kernel, given, prepared=prepared))
    a, _ = outcome.output
    assert launched[-2:] == [False, True]
    alone, _ = prepared(given["x"], given["ids"][:, :0])  # with no experts there is no GEMM
    assert launched[-2:] == [True, False]
    assert all(raw_bytes(a.fields[name]) == raw_bytes(field) for name, field in alone.fields.items())


@pytest.mark.parametrize(
    ("statements", "has_prologue"),
    [
        ("let a: bfloat16[m, k] = x[m, k]; h[m, k] = 2 * x[m, k]", False),
        ("h[m, k] = h[m, k] + x[m, k]; let a: bfloat16[m, k] = h[m, k]", False),
        ("let a: bfloat16[m, k] = h[m, k]; h[m, k] = x[m, k]", False),
        ("h[m, k] = x[m, k]; let t: bfloat16[k, m] = x[m, k]; let a: bfloat16[m, k] = 2 * x[m, k]", True),
    ],
)
def test_a_launch_that_updates_in_place_is_kept(statements, has_prologue):
    """Every CTA would apply the update, and a later one would read what an earlier has stored."""
    head = "kernel f(x: bfloat16[M, K], h: bfloat16[M, K], w: mxfp4[N, K]) -> h: bfloat16[M, K], y: bfloat16[M, N]"
    kernel = kernel_on("sm80", f"{USES}{head} {{ {statements}; {TAIL}")
    plan = plans.emitted(Request(kernel._ir, kernel._emulated, {"N": 64, "K": 128}, {"M": 1}, frozenset("w")))
    assert (plan.programs[-1].stage.prologue is not None) == has_prologue


def test_a_dependent_launch_takes_the_place_of_a_prologue():
    kernel = kernel_on("sm90", spec_of("a norm"))
    plan = plans.emitted(Request(kernel._ir, kernel._emulated, {"N": 64, "K": 128}, {"M": 1}, frozenset("w")))
    assert plan.tiling.block_m == 8 and plan.programs[-1].stage.prologue is None


def test_a_launch_whose_input_the_gemm_updates_is_kept():
    text = """kernel f(x: bfloat16[M, K], w: mxfp4[K, K]) -> x: bfloat16[M, K] {
      let a: bfloat16[m, k] = 2 * x[m, k]
      x[m, n] = x[m, n] + sum[k](a[m, k] * w[n, k]) }"""
    kernel = kernel_on("sm80", USES + text)
    plan = plans.emitted(Request(kernel._ir, kernel._emulated, {"K": 128}, {"M": 1}, frozenset("w")))
    assert plan.tiling.block_m == 8 and plan.programs[-1].stage.prologue is None
