"""Batches, ragged groups, and gathered rows."""

import pytest
import torch
from support.checking import GPU, USES, cases, check, check_random, device_of, kernel_on, moved, new_memory_full_of_nan

from garrison_dsl.tensors import random_inputs

GROUPED = """kernel f(x: bfloat16[T, K], token: int32[M], offsets: int32[E + 1], w: fp8_block[E, N, K])
  -> y: bfloat16[M, N] { y[m, n] = sum[k](x[token[m], k] * w[segment(offsets, m), n, k]) }"""
ROUTED = """kernel f(x: float16[T, K], ids: int32[T, J], p: float32[T, J], w: mlx[E, N, K]) -> y: float16[T, J, N] {
  y[t, j, n] = p[t, j] * sum[k](x[t, k] * w[ids[t, j], n, k]) }"""
KERNELS = {
    "flat": """kernel f(x: bfloat16[E, M, K], w: mxfp4[N, K]) -> y: bfloat16[E, M, N] {
      y[e, m, n] = sum[k](x[e, m, k] * w[n, k]) }""",
    "batched": """kernel f(x: bfloat16[E, M, K], w: nvfp4[E, N, K]) -> y: bfloat16[E, M, N] {
      y[e, m, n] = sum[k](x[e, m, k] * w[e, n, k]) }""",
    "batched by id": """kernel f(x: bfloat16[J, M, K], ids: int64[J], w: int8_row[E, N, K]) -> y: bfloat16[J, M, N] {
      y[j, m, n] = sum[k](x[j, m, k] * w[ids[j], n, k]) }""",
    "ragged and gathered": GROUPED,
    "ragged fp8": """kernel f(x: fp8_group[M, K], offsets: int32[E + 1], w: fp8_block[E, N, K], b: float32[E, N])
      -> y: bfloat16[M, N] {
      y[m, n] = sum[k](x[m, k] * w[segment(offsets, m), n, k]) + b[segment(offsets, m), n] }""",
    "ragged gradient": """kernel f(dy: bfloat16[M, N], offsets: int32[E + 1], w: fp8_row[E, N, K])
      -> dx: bfloat16[M, K] {
      dx[m, k] = sum[n](dy[m, n] * w[segment(offsets, m), n, k]) }""",
    "gathered": ROUTED,
    "gathered and gated": """kernel f(x: fp8_row[T, K], ids: int32[T], w: mxfp4[E, 2 * N, K]) -> y: mxfp8[T, N] {
      y[t, n] = silu(sum[k](x[t, k] * w[ids[t], 2 * n, k])) * sum[k](x[t, k] * w[ids[t], 2 * n + 1, k]) }""",
}
SIZES = {"T": 45, "J": 3, "M": 90, "E": 5, "N": 136, "K": 256}
PLACES = ["cpu", "sm90", GPU]


def checked_over_dirty_memory(kernel, inputs):
    wanted = check(kernel, inputs, ["w"]).output
    with new_memory_full_of_nan():
        y = kernel.prepare(w=inputs.pop("w"))(**inputs)
    assert torch.equal(y, wanted)
    return y


@pytest.mark.parametrize(
    ("place", "name"), cases(list(KERNELS), ["batched", "ragged and gathered", "ragged fp8", "gathered"])
)
def test_rows_find_their_matrices_in_one_launch(place, name):
    plan = check_random(place, USES + KERNELS[name], SIZES).plan
    if place != "cpu":
        assert plan.tensor_cores.matrices.kind == name.split()[0]
        assert len(plan.programs) == 1


@pytest.mark.parametrize(("place", "name"), cases(["ragged and gathered", "gathered"], ["gathered"], ["sm90"]))
def test_unprepared_experts(place, name):
    assert check_random(place, USES + KERNELS[name], SIZES, prepare=()).plan.path == "tensor-core"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("offsets", [[0, 0, 3, 3, 5, 5], [0] * 6, [2, 2, 2, 2, 2, 4], [-7, 1, 1, 2, 90, 2**31 - 1]])
def test_empty_experts_and_rows_outside_every_group(place, offsets):
    kernel = kernel_on(place, USES + GROUPED)
    inputs = {**random_inputs(kernel._ir, {**SIZES, "M": 5}), "offsets": torch.tensor(offsets, dtype=torch.int32)}
    y = checked_over_dirty_memory(kernel, moved(inputs, place))
    assert not y[: max(offsets[0], 0)].any() and not y[offsets[-1] :].any()


@pytest.mark.parametrize("place", PLACES)
def test_decreasing_offsets_stay_inside_the_tensors(place):
    kernel = kernel_on(place, USES + GROUPED)
    inputs = {**random_inputs(kernel._ir, SIZES), "offsets": torch.tensor([80, 3, 70, -5, 1000, 2], dtype=torch.int32)}
    inputs = moved(inputs, place)
    assert kernel.prepare(w=inputs.pop("w"))(**inputs).isfinite().all()


@pytest.mark.parametrize("place", PLACES)
def test_an_id_out_of_range_gives_exactly_zero(place):
    kernel = kernel_on(place, USES + ROUTED)
    ids = torch.tensor([[1, -1], [-1, -1], [5, 4]], dtype=torch.int32)
    inputs = {**random_inputs(kernel._ir, {**SIZES, "T": 3, "J": 2}), "ids": ids}
    y = checked_over_dirty_memory(kernel, moved(inputs, place))
    assert y.any(-1).tolist() == [[True, False], [False, False], [False, True]]


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize(("tokens", "experts", "block_m"), [(500, 40, 8), (12, 1100, 8), (200, 2, 128), (50, 3, 48)])
def test_routing_in_several_trips_and_through_a_deep_table(place, tokens, experts, block_m):
    kernel = kernel_on(place, USES + ROUTED.replace("{\n", f"{{ on cuda {{ block_m = {block_m} }}\n"))
    inputs = random_inputs(kernel._ir, {"T": tokens, "J": 3, "E": experts, "N": 16, "K": 64})
    assert checked_over_dirty_memory(kernel, moved(inputs, place)).any()


@pytest.mark.parametrize("place", [GPU])
@pytest.mark.parametrize("tokens", [1, 16, 2000])
def test_many_experts_without_host_synchronization(place, tokens):
    kernel = kernel_on(place, USES + ROUTED)
    inputs = random_inputs(kernel._ir, {"T": tokens, "J": 8, "E": 128, "N": 384, "K": 512}, device=device_of(place))
    prepared = kernel.prepare(w=inputs["w"])
    first = check(kernel, inputs, prepared=prepared).output
    graph = torch.cuda.CUDAGraph()  # capture fails on any synchronization
    with torch.cuda.graph(graph):
        again = prepared(inputs["x"], inputs["ids"], inputs["p"])
    graph.replay()
    assert torch.equal(again, first)


@pytest.mark.parametrize(("place", "block_m"), cases([48, 96], (), ["sm80", "sm90"]))
def test_tiles_between_two_powers_of_two(place, block_m):
    for text in ROUTED, GROUPED, KERNELS["gathered and gated"].replace("x: fp8_row", "x: bfloat16"):
        pinned = USES + text.replace("{", f"{{ on cuda {{ block_m = {block_m} }}\n", 1)
        assert check_random(place, pinned, SIZES | {"T": 200, "M": 300, "E": 3}).plan.tiling.block_m == block_m


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize("kept", [0, 1, 9])
def test_most_rows_have_no_expert_on_this_rank(place, kept):
    """Their tiles are dealt apart from the others, so some CTAs have only those, and some have none."""
    kernel = kernel_on(place, USES + ROUTED.replace("{\n", "{ on cuda { block_m = 8 }\n"))
    inputs = random_inputs(kernel._ir, {"T": 200, "J": 3, "E": 40, "N": 16, "K": 64})
    inputs["ids"] = torch.full_like(inputs["ids"], -1)
    inputs["ids"][:kept, 1] = torch.arange(kept)
    assert int(checked_over_dirty_memory(kernel, moved(inputs, place)).any(-1).sum()) == kept
