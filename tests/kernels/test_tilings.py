"""Every tiling gives right values, and the same bits on every call, however tiles are shared among blocks."""

from dataclasses import replace

import pytest
import torch
from support.checking import GPU, cases, check, kernel_on, linear, moved, source_of

from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.runtime.kernel import Kernel
from garrison_dsl.runtime.launch import add_value
from garrison_dsl.tensors import random_inputs

# block_m, block_n, consumer threads, family
SHAPES = [(m, n, t, "wgmma") for m in (8, 16, 32, 64, 128) for n, t in ((64, 128), (128, 128), (128, 256), (256, 256))]
SHAPES += [(256, 128, 256, "wgmma"), (16, 256, 512, "wgmma"), (8, 64, 128, "mma"), (32, 256, 256, "mma")]
SHAPES += [(8, 64, 512, "mma"), (16, 128, 512, "mma"), (64, 64, 512, "wgmma"), (128, 64, 256, "wgmma")]  # in K slices
SHAPES += [(16, 64, 384, "mma"), (64, 64, 384, "wgmma")]  # in three K slices
NAMES = ["-".join(map(str, shape)) for shape in SHAPES]


@pytest.mark.parametrize(
    ("place", "name"),
    cases(
        NAMES, ["8-64-128-mma", "16-128-128-wgmma", "256-128-256-wgmma", "8-64-512-mma", "128-64-256-wgmma"], ["sm90"]
    ),
)
def test_tiling(place, name):
    kernel = kernel_on(place, linear("int4_group", y="float32"))
    block_m = int(name.split("-")[0])
    inputs = moved(random_inputs(kernel._ir, {"M": 2 * block_m + 3, "N": 328, "K": 896}), place)
    prepared = kernel.prepare(w=inputs["w"])
    candidates = prepared._plan(prepared._bind((inputs["x"],), {})).candidates
    tiling = next(t for t in candidates if f"{t.block_m}-{t.block_n}-{t.consumers}-{t.family}" == name)
    for split_k, blocks in ((1, 4), (2, 5), (7, 11), (3, 60)):
        launched = replace(tiling, split_k=split_k, ctas=blocks)
        first, second = (check(kernel, inputs, tiling=lambda _, t=launched: t, prepared=prepared) for _ in range(2))
        assert first.comparison.relative_error < 0.003
        assert torch.equal(first.output, second.output)


# x, w, block_m, block_n, consumer threads, K slices
LOADING = {
    "tall": ("bfloat16", "int4_group", 128, 256, 256, 1),
    "four tiles in K slices": ("bfloat16", "mxfp4", 16, 256, 256, 2),
    "integers": ("int8_row", "int8_row", 64, 256, 128, 1),
}


@pytest.mark.parametrize(("place", "name"), cases(list(LOADING), list(LOADING)[:2], ["sm80"]))
def test_consumers_can_load_for_themselves(place, name):
    """Some shares are shorter than the pipeline, and leave a K slice with nothing."""
    x, w, *shape = LOADING[name]
    kernel = Kernel(kernel_on(place, linear(w, x, "float32"))._ir, TARGETS["sm80"])
    inputs = moved(random_inputs(kernel._ir, {"M": shape[0] + 9, "N": 328, "K": 896}), place)
    prepared = kernel.prepare(w=inputs["w"])
    candidates = prepared._plan(prepared._bind((inputs["x"],), {})).candidates
    tiling = next(t for t in candidates if [t.block_m, t.block_n, t.threads, t.k_slices] == shape and not t.producers)
    for split_k, blocks in ((1, 1), (3, 5), (7, 28)):
        launched = replace(tiling, split_k=split_k, ctas=blocks)
        assert (
            check(kernel, inputs, tiling=lambda _, t=launched: t, prepared=prepared).comparison.relative_error < 0.003
        )


# x, w, block_m, block_n, consumer threads
PROMOTING = {
    "two parts of rows": ("fp8_group", "fp8_block", 256, 128, 256),
    "two tiles in turn": ("fp8_group", "int4_group", 64, 256, 256),
    "short runs in turn": ("mxfp8", "mxfp8", 32, 64, 128),
    "K slices": ("fp8_row", "mxfp4", 128, 64, 256),
    "two parts with no scales": ("fp8_row", "fp8_row", 256, 128, 256),
    "three K slices": ("fp8_row", "int4_group", 64, 64, 384),
    "K slices that read scales late": ("fp8_group", "fp8_block", 256, 64, 256),
    "integer parts": ("int8_group", "int8_group", 256, 64, 128),
}


@pytest.mark.parametrize(("place", "name"), cases(list(PROMOTING), list(PROMOTING)[:4], ["sm90"]))
def test_partial_sums_are_promoted_in_parts(place, name):
    """Eleven steps, shared so that some blocks start, and some wrap round, amid the rows' eight scales."""
    x, w, *shape = PROMOTING[name]
    kernel = kernel_on(place, linear(w, x, "float32"))
    inputs = moved(random_inputs(kernel._ir, {"M": shape[0] + 9, "N": 136, "K": 1408}), place)
    prepared = kernel.prepare(w=inputs["w"])
    candidates = prepared._plan(prepared._bind((inputs["x"],), {})).candidates
    tiling = next(t for t in candidates if [t.block_m, t.block_n, t.consumers] == shape and t.family == "wgmma")
    for split_k, blocks in ((1, 1), (3, 5), (4, 11)):
        launched = replace(tiling, split_k=split_k, ctas=blocks)
        outcome = check(kernel, inputs, tiling=lambda _, t=launched: t, prepared=prepared)
        assert outcome.plan.tensor_cores.promotion and outcome.comparison.relative_error < 0.001


@pytest.mark.parametrize("place", ["sm90", GPU])
def test_k_slices_know_their_k_tiles_in_a_share_that_wraps_round(place):
    """The gradient of a format with a codebook for each row is the one kernel whose consumers use a step's number."""
    format = "format codebook[n, k] { q: uint3[n, k]; book: float16[n, q]; decode book }"
    text = linear("codebook", y="float32", uses=format).replace("[N, K])", "[K, N])").replace("w[n, k]", "w[k, n]")
    kernel = kernel_on(place, text)
    inputs = moved(random_inputs(kernel._ir, {"M": 40, "N": 256, "K": 1408}), place)
    prepared = kernel.prepare(w=inputs["w"])
    candidates = prepared._plan(prepared._bind((inputs["x"],), {})).candidates
    tiling = replace(next(t for t in candidates if (t.block_m, t.k_slices) == (64, 2)), split_k=4, ctas=7)
    assert check(kernel, inputs, tiling=lambda _: tiling, prepared=prepared).comparison.relative_error < 0.004


BUSY = {"mma": ("bfloat16", 64, (64, 128)), "wgmma": ("fp8_row", 256, (128, 64))}


@pytest.mark.parametrize("place", [GPU])
@pytest.mark.parametrize("family", BUSY)
def test_a_stage_is_not_refilled_under_loads_that_wait_behind_a_neighbours_stores(place, family):
    """Two blocks share a multiprocessor, and one sends its sums while the other is in its main loop."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these tilings are SM90's")
    x, rows, tile = BUSY[family]
    kernel = kernel_on(place, linear("int4_group", x))
    inputs = random_inputs(kernel._ir, {"M": rows, "N": 28672, "K": 4096}, device="cuda")
    prepared = kernel.prepare(w=inputs["w"])
    bound = prepared._bind((inputs["x"],), {})
    plan = prepared._plan(bound)
    wanted = (family, *tile, 128, 2)
    tiling = next(t for t in plan.candidates if (t.family, t.block_m, t.block_n, t.consumers, t.ctas_per_sm) == wanted)
    tiling = replace(tiling, split_k=3, ctas=2 * plan.request.target.sm_count)
    first = check(kernel, inputs, tiling=lambda _: tiling, prepared=prepared).output
    call, values = prepared._call_for(bound, tiling)
    add_value(values, "x", inputs["x"])
    assert all(torch.equal(call(dict(values)), first) for _ in range(100))


def small_table(bits):
    entries = ", ".join(str(0.3 * (-1.7) ** code) for code in range(1 << bits))
    format = f"type t = table({entries})\nformat small[n, k] {{ q: t[n, k]; s: bfloat16[n, k // 64]; decode q * s }}"
    return linear("small", y="float32", uses=format)


TABLE_KERNELS = {
    "two bits": small_table(2),
    "three bits": small_table(3),
    "forward": linear("bnb4", y="float32"),
    "gradient": linear("bnb4", y="float32").replace("bnb4[N, K]", "bnb4[K, N]").replace("w[n, k]", "w[k, n]"),
}


@pytest.mark.parametrize(("place", "direction"), cases(list(TABLE_KERNELS), "all", ["sm90"]))
def test_a_table_of_pairs_changes_no_bit(place, direction):
    kernel = kernel_on(place, TABLE_KERNELS[direction])
    inputs = moved(random_inputs(kernel._ir, {"M": 5, "N": 192, "K": 256}), place)
    prepared = kernel.prepare(w=inputs["w"])
    picked = next(t for t, _ in prepared._plan(prepared._bind((inputs["x"],), {})).ranking if t.pair_table)
    with_table, without = (
        check(kernel, inputs, tiling=lambda _, t=tiling: t, prepared=prepared)
        for tiling in (picked, replace(picked, pair_table=False))
    )
    assert "look_up_pair" in source_of(with_table.plan) and "look_up_pair" not in source_of(without.plan)
    assert torch.equal(with_table.output, without.output) and with_table.comparison.relative_error < 0.004


@pytest.mark.filterwarnings("ignore:.*never run on such a GPU")
@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize(
    ("target", "x", "w"),
    [("sm80", "bfloat16", "gptq"), ("sm86", "int8_row", "int8_group"), ("sm89", "fp8_group", "fp8_block")],
)
def test_targets_without_a_copy_engine(place, target, x, w):
    """Emulated, and assembled for the GPU at hand."""
    if place == "gpu" and "sm{}{}".format(*torch.cuda.get_device_capability()) != "sm90":
        pytest.skip("meant for an SM90 GPU")
    kernel = kernel_on(target, linear(w, x))
    outcome = check(kernel, moved(random_inputs(kernel._ir, {"M": 45, "N": 136, "K": 640}), place), ["w"])
    assert outcome.plan.tiling.family == "mma"
    assert outcome.comparison.relative_error < 0.004
