"""The kernels over panels, on the CPU and on emulated Metal, held to the reference."""

import pytest
import torch
from support.checking import THOROUGH, USES, check, linear
from support.processors import kernel_for, packing
from support.random_specs import draw, seeds

import garrison_dsl as gq
from garrison_dsl.language import library
from garrison_dsl.tensors import random_inputs

pytestmark = pytest.mark.filterwarnings("error")
ALL_USES = USES + "use std.ct; use std.bitnet\n"
FORMATS = [entry.name for entry in library() if entry.is_format and entry.instantiable]
N, K, ROWS = 40, 512, (2, 11)  # the second panel is partly filled, and each kernel takes one of the numbers of rows
QUICK = [
    ("cpu", "q8_0", "q4_k"),
    ("cpu", "q8_0", "q6_k"),
    ("cpu", "q8_0", "q8_0"),
    ("cpu", "mxfp4", "mxfp4"),
    ("cpu", "bfloat16", "q4_k"),
    ("metal", "bfloat16", "bnb4"),
    ("metal", "float16", "q6_k"),
]
EVERY = [(place, x, w) for place in ("cpu", "metal") for x in ("bfloat16", "q8_0") for w in FORMATS]


def inputs_of(kernel, rows, depth=K, **options):
    return random_inputs(kernel._ir, {"M": rows, "N": N, "K": depth, "E": 3, "T": 7}, **options)


def check_both_kernels(kernel, depth=K):
    plans = [check(kernel, inputs_of(kernel, rows, depth, exact=exact), "w").plan for rows in ROWS for exact in (0, 1)]
    assert all(plan.panels for plan in plans), plans[0].rejections
    return plans


@pytest.mark.parametrize(("place", "x", "w"), list(dict.fromkeys(QUICK + EVERY * THOROUGH)))
def test_formats(place, x, w):
    plans = check_both_kernels(kernel_for(packing(place), linear(w, x, "float32", ALL_USES)))
    assert len({plan.tiling for plan in plans}) == 2


@pytest.mark.parametrize("w", ["q4_k", "q6_k", "q8_0"])
@pytest.mark.parametrize("byte", [0xFF, 0x7F])
def test_the_largest_products_overflow_no_short_sum(w, byte):
    kernel = kernel_for(packing("cpu"), linear(w, "q8_0", "float32", ALL_USES))
    scales = {"q4_k": slice(0, 16), "q6_k": slice(192, 210), "q8_0": slice(0, 2)}[w]
    for rows in ROWS:
        inputs = inputs_of(kernel, rows, exact=True)
        inputs["x"].fields["blocks"].view(-1, 34)[:, 2:] = 0x80
        blocks = inputs["w"].fields["blocks"].view(N * K // (32 if w == "q8_0" else 256), -1)
        kept = blocks[:, scales].clone()
        blocks.fill_(byte)[:, scales] = kept
        assert check(kernel, inputs, "w").output.any()


@pytest.mark.parametrize("place", ["cpu", *["metal"] * THOROUGH])
@pytest.mark.parametrize(
    "element", ["float8_e4m3fn", *["float8_e5m2", "float8_e5m2fnuz", "float8_e4m3fnuz"] * THOROUGH]
)
def test_every_finite_code_of_a_small_float_is_decoded_exactly(place, element):
    values = torch.arange(256, dtype=torch.uint8).view(getattr(torch, element))
    w = torch.where(values.float().isfinite(), values.view(torch.uint8), 0).view(values.dtype)[:, None].repeat(1, 2)
    prepared = kernel_for(packing(place), linear(element, "float32", "float32")).prepare(w=w)
    assert "small float" in prepared.explain(torch.eye(2))
    assert torch.equal(prepared(torch.eye(2)), w.float().T)


@pytest.mark.parametrize(
    ("place", "x"), [("cpu", "int8_row"), ("metal", "float32"), *[("metal", "float16")] * THOROUGH]
)
def test_a_length_that_no_run_divides(place, x):
    check_both_kernels(kernel_for(packing(place), linear("ct_int_zero(3, 32)", x, "float32", ALL_USES)), depth=139)


@pytest.mark.parametrize("place", ["cpu", "metal"])
def test_rows_that_name_no_matrix_or_no_token_give_zero(place):
    text = f"""{USES} kernel f(x: bfloat16[T, K], token: int32[M], ids: int32[M], w: mlx[E, 2 * N, K])
      -> y: float32[M, N] {{
      y[m, n] = sum[k](x[token[m], k] * w[ids[m], n, k]) * sum[k](x[token[m], k] * w[ids[m], N + n, k]) }}"""
    kernel = kernel_for(packing(place), text)
    inputs = inputs_of(kernel, 6, 128)
    inputs["ids"], inputs["token"] = torch.tensor([[2, 2, -1, 3, 0, 1], [0, 7, 1, 1, 6, -1]], dtype=torch.int32)
    outcome = check(kernel, inputs, "w")
    assert outcome.plan.panels and outcome.output.any(-1).tolist() == [True, False, False, False, True, False]


@pytest.mark.parametrize(
    ("place", "w"),
    [("cpu", "gptq_act"), ("metal", "int8_row")] + [(place, w) for place, x, w in EVERY if x == "bfloat16"] * THOROUGH,
)
def test_the_gradient_of_experts_reads_the_forward_kernels_panels(place, w):
    head = f"{ALL_USES} kernel f(ids: int32[M], w: {w}[E, N, K], "
    forward = head + "x: bfloat16[M, K]) -> y: float32[M, N] { y[m, n] = sum[k](x[m, k] * w[ids[m], n, k]) }"
    backward = head + "x: bfloat16[M, N]) -> y: float32[M, K] { y[m, k] = sum[n](x[m, n] * w[ids[m], n, k]) }"
    if w.startswith("gptq_"):  # each expert would have an order of its own
        forward, backward = (text.replace("[E, ", "[").replace("ids[m], ", "") for text in (forward, backward))
    forward, backward = (kernel_for(packing(place), text) for text in (forward, backward))
    inputs = random_inputs(backward._ir, {"M": 7, "N": 296, "K": K, "E": 2})
    inputs["ids"][:] = torch.tensor([1, 1, 1, 1, 2, 0, -1])
    packed = forward.prepare(w=inputs["w"]).tensors["w"]
    prepared = backward.prepare(w=packed)
    assert check(backward, inputs, prepared=prepared).plan.panels.transposed
    assert prepared.tensors["w"]._packs.values is packed._packs.values


@pytest.mark.parametrize("rows", [1, 4])
def test_a_long_sum_that_always_rounds_down_keeps_the_bound(rows):
    """Added one after another, every product but the first would be lost."""
    kernel, depth = kernel_for(packing("cpu"), linear("int8", "float32", "float32")), 8192
    x = torch.full((rows, depth), 0.99 * 2.0**-24).index_fill(1, torch.tensor(0), 1.0)
    outcome = check(kernel, {"x": x, "w": torch.ones(1, depth, dtype=torch.int8)}, "w")
    assert outcome.plan.panels and outcome.output.min() > 1 + 0.8 * depth * 2.0**-24


def test_rows_span_several_tiles_and_a_nan_stays_in_its_own():
    kernel = kernel_for(packing("cpu"), linear("q8_0", "q8_0", "float32", ALL_USES))
    inputs = inputs_of(kernel, 531)
    inputs["x"].fields["blocks"].view(531, -1)[264, :2] = 0xFF
    assert check(kernel, inputs, "w").output.isnan().any(-1).nonzero().tolist() == [[264]]


def test_one_wrong_bit_in_each_column_fails_the_check():
    kernel = kernel_for(packing("cpu"), linear("q4_k", "q8_0", "float32", ALL_USES))
    inputs = inputs_of(kernel, 11, exact=True)
    prepared = kernel.prepare(w=inputs["w"])
    prepared.check(prepared(inputs["x"]), inputs["x"])
    prepared.tensors["w"]._packs.values["$packed0"][:32] ^= 1
    with pytest.raises(gq.Error, match="is wrong"):
        prepared.check(prepared(inputs["x"]), inputs["x"])


@pytest.mark.filterwarnings("ignore:.*as stored")
@pytest.mark.parametrize("place", ["cpu", "metal"])
@pytest.mark.parametrize("seed", seeds(60) if THOROUGH else [])
def test_random_kernel(place, seed):
    case = draw(seed)
    kernel = kernel_for(packing(place), case.text)
    check(kernel, random_inputs(kernel._ir, case.sizes, seed), "w")


@pytest.mark.skipif(not THOROUGH, reason="needs GARRISON_THOROUGH=1")
def test_each_product_of_a_chain_has_its_own_panels():
    text = f"""{USES} kernel f(x: bfloat16[M, K], up: q4_k[N, K], down: int8_row[K, N]) -> y: float32[M, K] {{
      let h: int8_row[m, n] = relu(sum[k](x[m, k] * up[n, k]))
      y[m, k] = sum[n](h[m, n] * down[k, n]) }}"""
    kernel = kernel_for(packing("cpu"), text)
    inputs = inputs_of(kernel, 2)
    x = inputs.pop("x")
    prepared = kernel.prepare(**inputs)
    assert prepared.explain(x).count("cpu-panels") == 2
    prepared.check(prepared(x), x)
