"""Each way in which the schedule can bring the operands to the instruction gives right values, and repeats its bits."""

import re
from dataclasses import replace

import pytest
import torch
from support.checking import USES, cases, check, kernel_on, linear, moved
from targets.plans import plan_for

from garrison_dsl.backends import CUDA
from garrison_dsl.runtime import plans
from garrison_dsl.tensors import random_inputs

SIZES = {"M": 203, "N": 512, "K": 1408}
UNSWAPPED = {"swapped": False, "cluster": 1, "k_slices": 1}
STORED = {"swapped": True, "as_stored": True, "block_m": 32}


def product(arguments, value, y="bfloat16[M, N]", indices="m, n"):
    return f"{USES}kernel f({arguments}) -> y: {y} {{ y[{indices}] = {value} }}"


BY_BLOCK = linear("fp8_block", "fp8_group")
WEIGHT_GRADIENT = product(
    "x: fp8_group[M, K], w: fp8_group[N, K], c: float32[M, N]", "c[m, n] + sum[k](x[m, k] * w[n, k])", "float32[M, N]"
)
MN_MAJOR = product("x: bfloat16[K, M], w: bfloat16[K, N]", "sum[k](x[k, m] * w[k, n])")
INPUT_GRADIENT = product("x: bfloat16[M, K], w: bnb4[K, N]", "sum[k](x[m, k] * w[k, n])")
RAGGED = product(
    "x: fp8_group[M, K], offsets: int32[E + 1], w: fp8_block[E, N, K]", "sum[k](x[m, k] * w[segment(offsets, m), n, k])"
)
GATHERED = product("x: fp8_group[M, K], ids: int32[M], w: fp8_block[E, N, K]", "sum[k](x[m, k] * w[ids[m], n, k])")
GATED = product(
    "x: fp8_row[M, K], w: fp8_row[2 * N, K]", "silu(sum[k](x[m, k] * w[n, k])) * sum[k](x[m, k] * w[N + n, k])"
)

# The spec, whether its weights are prepared, what the tiling must have, and any other sizes.
ROUTES = {
    "unswapped, 192 columns": (BY_BLOCK, True, {**UNSWAPPED, "block_m": 128, "block_n": 192}, {"N": 456}),
    "unswapped, two parts": (BY_BLOCK, True, {**UNSWAPPED, "block_m": 128, "block_n": 256}, {}),
    "unswapped, two tiles": (BY_BLOCK, False, {**UNSWAPPED, "block_m": 256, "block_n": 128}, {}),
    "unswapped, three warpgroups": (BY_BLOCK, True, {**UNSWAPPED, "block_m": 192}, {}),
    "unswapped, K slices": (BY_BLOCK, True, {"swapped": False, "k_slices": 4}, {"M": 70}),
    "unswapped, stores from registers": (BY_BLOCK, True, {**UNSWAPPED, "out_stages": 0}, {"N": 203}),
    "unswapped, a scale for each column": (WEIGHT_GRADIENT, False, {**UNSWAPPED, "block_n": 128}, {"N": 200}),
    "unswapped, short groups": (linear("mxfp8", "mxfp8"), True, UNSWAPPED, {"K": 416}),
    "unswapped, integers": (linear("int8_group", "int8_group"), False, UNSWAPPED, {}),
    "unswapped, gated": (GATED, False, UNSWAPPED, {}),
    "unswapped, ragged": (RAGGED, True, UNSWAPPED, {"E": 3, "K": 384}),
    "unswapped, gathered": (GATHERED, True, UNSWAPPED, {"E": 3, "K": 384}),
    "multicast of B": (BY_BLOCK, True, {"cluster_m": 2, "block_m": 128, "k_slices": 1}, {"M": 300}),
    "multicast of A": (linear("fp8_row", "fp8_row"), False, {"cluster_n": 2, "k_slices": 1}, {}),
    "MN-major": (MN_MAJOR, False, {**UNSWAPPED, "as_stored": True}, {"M": 200, "N": 328, "K": 330}),
    "MN-major in a cluster": (MN_MAJOR, False, {"cluster_n": 2, "as_stored": True}, {"M": 200, "K": 330}),
    "decoded first": (INPUT_GRADIENT, True, {**UNSWAPPED, "as_stored": True}, {"K": 330}),
    "the tallest transposed tile": (INPUT_GRADIENT, True, {"swapped": True, "block_m": 256}, {"K": 330}),
    "MXFP4 as stored": (linear("mxfp4"), False, {**STORED, "pair_table": True}, {"M": 40, "N": 200}),
    "NVFP4 as stored": (linear("nvfp4"), False, STORED, {"M": 40, "K": 416}),
    "NF4 as stored": (linear("bnb4"), False, {**STORED, "k_slices": 2}, {"M": 40, "N": 200}),
    "GPTQ as stored": (linear("gptq"), False, STORED, {"M": 40, "N": 200}),
    "FP8 by block as stored": (BY_BLOCK, False, STORED, {"M": 40, "N": 200}),
    "packed on each call": (linear("mxfp4"), False, {"as_stored": False, "block_m": 32}, {"M": 40, "N": 200}),
}
QUICK = ["unswapped, a scale for each column", "unswapped, ragged", "multicast of B", "MN-major in a cluster"]
QUICK += ["decoded first", "NF4 as stored", "GPTQ as stored", "packed on each call"]


@pytest.mark.parametrize(("place", "name"), cases(list(ROUTES), QUICK, ["sm90"]))
def test_route(place, name):
    text, prepares, wanted, sizes = ROUTES[name]
    kernel = kernel_on(place, text)
    if place == "gpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these tilings are SM90's")
    inputs = moved(random_inputs(kernel._ir, {**SIZES, **sizes}), place)
    prepared = kernel.prepare(w=inputs["w"]) if prepares else kernel.prepare()
    rest = {key: value for key, value in inputs.items() if key in prepared._open}
    candidates = prepared._plan(prepared._bind((), rest)).candidates
    tiling = next(t for t in candidates if all(getattr(t, key) == value for key, value in wanted.items()))
    for split_k, ctas in ((1, 2), (3, 10)):
        launched = replace(tiling, split_k=split_k, ctas=ctas)
        outcome = check(kernel, inputs, tiling=lambda _, t=launched: t, prepared=prepared)
    again = check(kernel, inputs, tiling=lambda _: launched, prepared=prepared)
    assert torch.equal(outcome.output, again.output)


def test_a_warp_frees_a_stage_in_its_own_cta_before_the_other():
    """The other order lets the peer run a lap ahead of a warp that is preempted, which ends the launch with a fault."""
    plan = plan_for("sm90", BY_BLOCK, SIZES | {"M": 300})
    tiling = next(each for each in plan.candidates if each.cluster > 1)
    source = CUDA.show(plans.emitted(plan.request, tiling).programs[-1], plan.request.target, "source")
    calls = " ".join(re.findall(r"gq_(\w+)\(", source.partition("__global__")[2]))
    assert 0 < calls.count("arrive_cluster") == calls.count("mbarrier_arrive bar_warp_sync mbarrier_arrive_cluster")


@pytest.mark.parametrize("target", ["sm90", "sm100"])
@pytest.mark.parametrize("format", ["mxfp4", "fp8_row", "gptq", "bfloat16"])
def test_no_tiling_asks_for_a_box_that_the_driver_refuses(target, format):
    plan = plan_for(target, linear(format), {"M": 16, "N": 28672, "K": 4096}, prepared="", flagship=True)
    shapes = {(each.block_n, each.block_k, each.swapped, each.as_stored): each for each in plan.candidates}
    maps = [each for tiling in shapes.values() for each in plans.emitted(plan.request, tiling).programs[-1].tensor_maps]
    assert maps and all(each.box_rows <= 256 for each in maps if isinstance(each.box_rows, int))
