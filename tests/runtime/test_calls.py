"""What a call accepts, what it refuses, and what it must not depend on."""

import threading

import numpy
import pytest
import torch
from support.checking import GPU, USES, check, device_of, kernel_on, linear, moved
from targets.plans import plan_for

import garrison_dsl as gq
from garrison_dsl.runtime import machine
from garrison_dsl.runtime.launch import Call
from garrison_dsl.tensors import random_inputs

PLACES = ["cpu", "sm90", GPU]
SIZES = {"M": 4, "N": 64, "K": 128}


def layer(place, format="mxfp4", **sizes):
    kernel = kernel_on(place, linear(format))
    inputs = moved(random_inputs(kernel._ir, {**SIZES, **sizes}), place)
    return kernel, kernel.prepare(w=inputs["w"]), inputs["x"], inputs["w"]


@pytest.mark.parametrize("place", PLACES)
def test_strided_and_misaligned_rows_give_the_bits_of_their_dense_copy(place):
    _, prepared, x, _ = layer(place)
    wide, shifted = torch.cat([x, x], 1)[:, :128], torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    assert not wide.is_contiguous() and shifted.data_ptr() % 16
    for same in (wide, shifted, x.T.contiguous().T, x.clone().requires_grad_()):
        assert torch.equal(prepared(same), prepared(x=x))


@pytest.mark.parametrize("place", PLACES)
def test_no_rows(place):
    _, prepared, x, _ = layer(place)
    assert prepared(x[:0]).shape == (0, 64)


@pytest.mark.parametrize("place", ["cpu", GPU])
def test_an_empty_sum_is_zero(place):
    text = (
        "kernel f(x: float32[M, K], w: float32[N, K]) -> y: float32[M, N] { y[m, n] = 1 + sum[k](x[m, k] * w[n, k]) }"
    )
    x, w = (torch.empty(rows, 0, device=device_of(place)) for rows in (2, 3))
    assert kernel_on(place, text)(x, w).tolist() == [[1.0] * 3] * 2


@pytest.mark.parametrize(("place", "rows"), [("cpu", (1, 7, 200)), ("sm90", (3, 1, 8, 5))])
def test_another_number_of_rows_compiles_nothing(place, rows):
    kernel, prepared, x, w = layer(place, M=200)
    prepared(x[: rows[0]])
    loaded = machine._load.cache_info().misses
    for count in rows:
        check(kernel, {"x": x[:count], "w": w}, prepared=prepared)
    assert machine._load.cache_info().misses == loaded


def test_prepared_weights_take_no_more_room_and_let_go_of_the_original():
    _, prepared, _, w = layer("sm90", "nvfp4")
    assert prepared.tensors["w"].nbytes == w.nbytes
    assert list(prepared._values) == ["w.g"]


@pytest.mark.parametrize("place", PLACES)
def test_scalars_by_value_and_as_tensors(place):
    head = "kernel f(x: bfloat16[M, K], w: mxfp4[N, K], alpha: float32) -> y: float32[M, N]"
    kernel = kernel_on(place, f"{USES}{head} {{ y[m, n] = alpha * sum[k](x[m, k] * w[n, k]) }}")
    _, _, x, w = layer(place)
    prepared = kernel.prepare(w=w)
    once = prepared(x, 1)
    assert once.any() and torch.equal(prepared(x, alpha=0.5), once / 2)
    assert torch.equal(prepared(x, torch.tensor(4.0, device=x.device)), once * 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, p, x, w: p(x.float()), "'x' must be bfloat16"),
        (lambda k, p, x, w: p(x[:, :64]), "K = 128"),
        (lambda k, p, x, w: p(x, w), "too many arguments"),
        (lambda k, p, x, w: p(), "'x' of 'linear' is missing"),
        (lambda k, p, x, w: p(x, w=w), "'w' of 'linear' was already given"),
        (lambda k, p, x, w: p([1, 2]), "'x' must be"),
        (lambda k, p, x, w: p(x.to("meta")), "prepared on cpu"),
        (lambda k, p, x, w: k(x.to("meta"), w.to("meta")), "no target for the device meta"),
        (lambda k, p, x, w: k(x, w.dequantize()), "give a quantized tensor"),
        (lambda k, p, x, w: k.prepare(weights=w), "no argument 'weights'"),
    ],
)
def test_wrong_arguments(call, message):
    kernel, prepared, x, w = layer("cpu")
    prepared(x)
    with pytest.raises(gq.Error, match=message):
        call(kernel, prepared, x, w)


def test_the_packed_axis_of_a_prepared_argument_still_counts():
    kernel = kernel_on("cpu", linear("int4", "float32", "float32"))
    prepared = kernel.prepare(w=torch.full((2, 4), 0x11, dtype=torch.uint8))
    assert prepared(torch.ones(1, 7)).tolist() == [[7, 7]]
    with pytest.raises(gq.Error, match="axis 1 of 'w' has size 4 bytes, but it must have 32"):
        prepared(torch.ones(1, 64))
    turned = kernel_on(
        "cpu", linear("int4", "float32", "float32").replace("[N, K]", "[K, N]").replace("[n, k]", "[k, n]")
    )
    assert turned.prepare(w=torch.full((3, 2), 0x11, dtype=torch.uint8))(torch.ones(1, 3)).tolist() == [[3] * 4]


@pytest.mark.parametrize("place", PLACES)
def test_constants_keep_all_their_digits(place):
    kernel = kernel_on(place, "kernel f(x: float32[M]) -> y: float32[M] { y[m] = x[m] * 1.00000012 }")
    assert kernel(torch.ones(1, device=device_of(place))).item() == 1 + 2**-23


@pytest.mark.parametrize("place", PLACES)
def test_no_columns(place):
    _, prepared, x, _ = layer(place, N=0)
    assert prepared(x).shape == (4, 0)


@pytest.mark.parametrize("place", PLACES)
def test_names_of_a_spec_stay_names(place):
    text = """kernel class(int: bfloat16[T, block], threadIdx: mxfp4[min, block], T_: float32[min])
      -> def: float32[T, min] {
      def[lane, thread] = sum[stage](int[lane, stage] * threadIdx[thread, stage]) + T_[thread] }"""
    kernel = kernel_on(place, USES + text)
    inputs = moved(random_inputs(kernel._ir, {"T": 3, "block": 128, "min": 64}), place)
    assert check(kernel, inputs, ["threadIdx"]).comparison.relative_error < 1e-5


@pytest.mark.parametrize("place", ["cpu", GPU])
def test_threads_can_call_one_kernel_at_once(place):
    _, prepared, x, _ = layer(place, K=4096 if place == "gpu" else 128)
    expected, outputs = prepared(x), []

    def work():
        with torch.cuda.stream(torch.cuda.Stream() if place == "gpu" else None):
            outputs.extend(prepared(x).cpu() for _ in range(50))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(outputs) == 200 and all(torch.equal(output, expected.cpu()) for output in outputs)


@pytest.mark.parametrize("place", [GPU])
def test_a_graph_keeps_its_scratch_memory(place):
    _, prepared, rows, _ = layer(place, M=64, N=512, K=8192)
    x = rows[:1].clone()
    prepared(x)
    assert "split_k=1," not in prepared.explain(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = prepared(x)
    prepared(rows)
    filled = [torch.full((1 << size,), 7.0, device="cuda") for size in range(8, 22)]
    x.copy_(rows[1:2])
    graph.replay()
    assert torch.equal(y, prepared(rows[1:2])) and all((each == 7).all() for each in filled)


@pytest.mark.parametrize("place", [GPU])
def test_launches_go_to_the_current_stream(place):
    _, prepared, x, _ = layer(place)
    expected, late = prepared(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = prepared(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("place", [GPU])
def test_offsets_past_32_bits(place):
    kernel, prepared, x, w = layer(place, M=65537, N=32768)
    assert torch.allclose(prepared(x)[-2:].double(), kernel.reference(x[-2:], w), rtol=0.01, atol=0.01)


def test_an_integer_argument_is_checked_by_its_range_and_not_planned_by_its_value():
    kernel = gq.loads("kernel f(x: float32[N], c: int8) -> y: float32[N] { y[n] = x[n] + c }").kernel().prepare()
    assert [kernel(torch.zeros(1), c).item() for c in range(64, 128)] == list(range(64, 128))
    assert len(kernel._calls) == 1 and kernel(torch.zeros(1), numpy.int64(-128)) == -128
    for wrong in (128, numpy.int64(-129)):
        with pytest.raises(gq.Error, match="int8"):
            kernel(torch.zeros(1), wrong)


def test_a_weight_may_have_been_encoded_by_another_rule():
    own = "format own[n, k] { q: float4_e2m1fn[n, k]; s: float8_e8m0fnu[n, k // 32]; decode q * s }"
    w = gq.loads(USES).format("mxfp4").quantize(torch.ones(8, 64))
    assert (kernel_on("cpu", linear("own", uses=own))(torch.ones(2, 64).bfloat16(), w) == 64).all()


def test_activations_whose_offsets_would_wrap_are_refused():
    plan = plan_for("sm80", linear("mxfp4"), {"M": 1, "N": 64, "K": 4096})
    place = machine.machine_for(torch.device("cpu"), plan.request.target)
    with pytest.raises(gq.Error, match="split the batch"):
        Call(place, plan, {"M": 2**22, "N": 64, "K": 4096}, None)
