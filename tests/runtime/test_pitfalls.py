"""Faults that other kernel libraries have shipped, each with its right value.

The kinds that are held elsewhere:

- strided rows, streams, graphs and their scratch memory: test_calls.py
- empty experts and unrouted slots: ../kernels/test_rows.py
- overflow before scaling, extreme scales: test_rare_values.py
- races, damage and keys in the cache: test_cache.py and test_tuning.py
- torch.compile, autocast and state_dict: ../nn/test_nn_linear.py
"""

import hashlib
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints.folders import LAYER, in_layer, packed, write_folder
from support.checking import GPU, USES, cases, check, device_of, kernel_on, linear, moved, new_memory_full_of_nan
from support.values import assert_same, normal, raw_bytes

import garrison_dsl as gq
from garrison_dsl.backends import backend_of
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.language import library
from garrison_dsl.passes.pipeline import lower
from garrison_dsl.plan.results import Request
from garrison_dsl.runtime.formats import quantize_on
from garrison_dsl.runtime.machine import machine_for
from garrison_dsl.tensors import random_inputs

PLACES = ["cpu", "sm90", GPU]
INT4 = "per_block(int4, cols = {}, scale = float16)"
ROUTED = """kernel f(x: bfloat16[T, K], ids: int32[T, J], w: int8_row[E, N, K]) -> y: float32[T, J, N] {
  y[t, j, n] = sum[k](x[t, k] * w[ids[t, j], n, k]) }"""


def format_of(name):
    return gq.loads(USES).format(name)


def quantized(place, name, tensor):
    """By the generated kernels of `place`."""
    if place == "gpu":
        return format_of(name).quantize(tensor)
    return quantize_on(machine_for(tensor.device, TARGETS[place]), format_of(name), tensor)


def problem(place, text, **sizes):
    kernel = kernel_on(place, text)
    return kernel, moved(random_inputs(kernel._ir, sizes), place)


def misaligned(tensor):
    flat = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=tensor.device)
    return flat[1:].view(tensor.shape).copy_(tensor)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def assert_near(found, wanted):
    assert wanted.any()
    torch.testing.assert_close(found.double(), wanted.double(), rtol=0, atol=0.01 * wanted.abs().max().item())


@pytest.mark.parametrize("place", PLACES)
def test_quantizing_a_view_gives_the_bytes_of_its_dense_copy(place):
    w = normal(128, 128).bfloat16().to(device_of(place))[::2]
    wanted = format_of("bnb4").quantize(w.cpu().contiguous())
    for view in (w, misaligned(w)):
        for name, field in quantized(place, "bnb4", view).fields.items():
            assert raw_bytes(field.cpu()) == raw_bytes(wanted.fields[name])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("disguise", [strided, misaligned])
def test_every_argument_may_be_a_view(place, disguise):
    kernel, inputs = problem(place, USES + ROUTED, T=3, J=2, E=4, N=64, K=128)
    wanted, w = check(kernel, inputs, ["w"]).output, inputs["w"]
    views = w.format.bind({name: disguise(field) for name, field in w.fields.items()}, w.shape)
    assert torch.equal(kernel.prepare(w=views)(disguise(inputs["x"]), disguise(inputs["ids"])), wanted)


@pytest.mark.parametrize(("target", "prepared"), [("cpu", ""), ("sm90", ""), ("sm90", "w"), ("metal", "")])
def test_the_offsets_of_a_large_output_have_64_bits(target, prepared):
    kernel = gq.loads(linear("mxfp4")).kernel()._ir
    request = Request(kernel, TARGETS[target], {"N": 32768, "K": 128}, {"M": 65537}, frozenset(prepared))
    source = backend_of(TARGETS[target]).source(lower(request).programs[-1], TARGETS[target]).text
    indices = re.findall(r"gq_st_global_b\d+\(arg_y, (\w+|.*)", source)
    assert indices and all(
        re.search(rf"(int64_t|\blong\b) {re.escape(each)} =", source) or re.search(r"int64_t|\blong\b", each)
        for each in indices
    )


@pytest.mark.parametrize("place", ["cpu", "sm90", "metal", GPU])
def test_experts_that_lie_past_32_bits_are_read_in_place(place):
    """On the CPU, the 2 GiB that are never touched take no memory."""
    kernel, inputs = problem(place, USES + ROUTED, T=2, J=1, E=1, N=64, K=128)
    small, count = inputs["w"], 2**31 // (64 * 128) + 1
    fields = {name: field.new_empty((count, *field.shape[1:])) for name, field in small.fields.items()}
    for name, field in fields.items():
        field[-1:] = small.fields[name]
    ids = torch.zeros_like(inputs["ids"])
    y = kernel(inputs["x"], ids + (count - 1), small.format.bind(fields, (count, 64, 128)))
    assert_near(y, kernel.reference(inputs["x"], ids, small))


@pytest.mark.parametrize("place", PLACES)
def test_rows_that_lie_past_32_bits_are_gathered(place):
    text = """kernel f(x: bfloat16[T, K], token: int32[M], w: mxfp4[N, K]) -> y: float32[M, N] {
      y[m, n] = sum[k](x[token[m], k] * w[n, k]) }"""
    kernel, inputs = problem(place, USES + text, T=2, M=2, N=64, K=128)
    x, token = inputs["x"].new_empty((2**24 + 2, 128)), inputs["token"].new_tensor([1, 0])
    x[-2:] = inputs["x"]
    assert_near(kernel.prepare(w=inputs["w"])(x, token + 2**24), kernel.reference(inputs["x"], token, inputs["w"]))


@pytest.mark.parametrize(
    ("place", "shape"), [("sm90", (4, 64, 128)), pytest.param("gpu", (129, 4096, 4096), marks=GPU.marks)]
)
def test_the_last_of_many_large_experts_is_quantized_packed_and_multiplied(place, shape):
    count, rows, depth = shape
    floats = torch.zeros(shape, dtype=torch.bfloat16, device=device_of(place))
    floats[-2:] = normal(2, rows, depth).to(floats)
    kernel, x = kernel_on(place, USES + ROUTED), normal(3, depth).to(floats)
    ids = torch.tensor([[0, 1], [1, 0], [1, 1]], dtype=torch.int32, device=x.device)
    y = kernel.prepare(w=quantized(place, "int8_row", floats))(x, ids + (count - 2))
    last = format_of("int8_row").quantize(floats[-2:].cpu())
    assert_near(y.cpu(), kernel.reference(x.cpu(), ids.cpu(), last))


@pytest.mark.parametrize(("place", "columns"), cases([32808], "all", ["cpu", "sm90", "metal"]))
def test_every_element_of_a_wide_ragged_output_is_written(place, columns):
    kernel, inputs = problem(place, linear(INT4.format(64), "float16", "float16"), M=16, N=columns, K=128)
    prepared = kernel.prepare(w=inputs["w"])
    with new_memory_full_of_nan():
        y = prepared(inputs["x"])
    assert_near(y, kernel.reference(**inputs))


@pytest.mark.parametrize("place", ["cpu", GPU])
def test_sizes_that_no_tile_divides(place):
    kernel, inputs = problem(place, linear("mxfp4"), M=33, N=2880, K=2880)
    prepared, wanted = kernel.prepare(w=inputs["w"]), kernel.reference(**inputs)
    for rows in (1, 17, 33):
        assert_near(prepared(inputs["x"][:rows]), wanted[:rows])


def test_a_size_that_the_format_forbids_is_refused_when_the_layer_is_built():
    eighths = gq.loads("format f[n, k] { q: int4[n, k]; s: float16[n, k // (K // 8)]; decode q * s }").format("f")
    with pytest.raises(gq.Error, match="K = 7"):
        gq.nn.QuantLinear.from_float(torch.nn.Linear(7, 64, device="meta"), eighths)


@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_rows_launch_nothing_even_to_quantize_them(place, leading, monkeypatch):
    fp8, device = format_of("fp8_row"), device_of(place)
    layer = gq.nn.QuantLinear(fp8.quantize(normal(64, 128)).to(device), activations=fp8)
    x = torch.empty(*leading, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    layer(x).sum().backward()  # packs the weight, which does launch
    monkeypatch.setattr("garrison_dsl.runtime.launch.Step.__call__", lambda *_: pytest.fail("launched"))
    y = layer(x)
    assert (y.shape, torch.autograd.grad(y.sum(), x)[0].shape) == ((*leading, 64), x.shape)


@pytest.mark.parametrize("place", PLACES)
def test_a_row_of_zeros_gives_zeros_and_leaves_the_others_alone(place):
    text = """kernel f(x: bfloat16[M, K], w: fp8_row[N, K]) -> y: bfloat16[M, N] {
      let a: fp8_row[m, k] = x[m, k]
      y[m, n] = sum[k](a[m, k] * w[n, k]) }"""
    kernel, device = kernel_on(place, USES + text), device_of(place)
    x, w = normal(2, 128).bfloat16().to(device), normal(64, 128, seed=1).to(device)
    wanted = kernel.prepare(w=format_of("fp8_row").quantize(w))(x)
    assert wanted.all()
    x[0] = w[5] = wanted[0] = wanted[:, 5] = 0
    assert torch.equal(kernel.prepare(w=format_of("fp8_row").quantize(w))(x), wanted)


def extreme_rows():
    """Zeros, subnormals, and finite values of every size."""
    peaks = torch.tensor([0, 1e-45, 1e-40, 1e-38, 1e-20, 1e-8, 1, 1e5, 1e10, 1e30, 1e38, 0, 0, 0, 0, 0])
    return peaks[:, None] * torch.linspace(-1, 1, 256)


@pytest.mark.parametrize("name", [entry.name for entry in library() if entry.has_encode and entry.instantiable])
def test_finite_values_never_quantize_to_nan_or_infinity(name):
    format = gq.loads(USES + "use std.ct; use std.bitnet").format(name)
    for values in (extreme_rows(), *(row.expand(16, -1) for row in extreme_rows()[:4])):
        assert format.quantize(values).dequantize().isfinite().all()


@pytest.mark.parametrize(("place", "name"), cases(["fp8_row", "nvfp4", "mxfp4", "bnb4"], ["fp8_row"]))
def test_nor_do_they_in_generated_kernels(place, name):
    assert quantized(place, name, extreme_rows().to(device_of(place))).dequantize().isfinite().all()


@pytest.mark.filterwarnings("ignore:.*longer decode")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("prepare", [False, True], ids=["in place", "prepared"])
def test_every_code_of_an_element_and_of_a_scale(place, prepare):
    codes, device = torch.arange(256).to(torch.uint8), device_of(place)
    one = torch.full((256,), 127, dtype=torch.uint8)
    q = torch.cat([codes, torch.full_like(codes, 0x38)])[:, None].expand(512, 32)
    w = format_of("mxfp8").bind({"q": q, "s": torch.cat([one, codes])[:, None]}, (512, 32)).to(device)
    wanted = torch.cat([codes.view(torch.float8_e4m3fn).float(), codes.view(torch.float8_e8m0fnu).float()])
    kernel, x = kernel_on(place, linear("mxfp8", y="float32")), torch.eye(1, 32).bfloat16().to(device)
    y = kernel.prepare(w=w)(x) if prepare else kernel(x, w)
    assert_same(y[0].cpu(), wanted)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("version", "zero"), [("gptq", 7), ("gptq_v2", 8)])
def test_each_version_of_gptq_keeps_its_meaning_of_a_zero_point(place, version, zero, tmp_path):
    codes = torch.full((64, 128), 8)
    codes[1] = 9
    tensors = {"qweight": packed(codes, 4).t(), "qzeros": packed(torch.full((1, 64), zero), 4)}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": version}
    write_folder(tmp_path, in_layer({**tensors, "scales": torch.ones(1, 64).half()}), {"quantization_config": config})
    w = gq.checkpoints.read(tmp_path)[f"{LAYER}.weight"].to(device_of(place))
    kernel = kernel_on(place, linear(f"gptq(4, 128, add = {8 - zero})", "float16", "float16"))
    y = kernel.prepare(w=w)(torch.ones(1, 128, dtype=torch.float16, device=w.device))
    assert y.tolist() == [[0, 128] + [0] * 62]


@pytest.mark.parametrize("place", [GPU])
def test_a_call_runs_on_its_tensors_gpu_and_not_on_the_current_one(place):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, x = gq.nn.QuantLinear(format_of("mxfp4").quantize(normal(64, 4096))), normal(4, 4096).bfloat16()
    wanted = layer(x)
    with torch.cuda.device(0):
        y = layer.to("cuda:1")(x.to("cuda:1"))
        assert (y.device.index, torch.cuda.current_device()) == (1, 0)
        assert_near(y.cpu(), wanted)
        with pytest.raises(gq.Error, match="the layer is on cuda:1, but its input is on cuda:0"):
            layer(x.to("cuda:0"))


def split_sum(place, rows):
    """A kernel whose sum along K is shared among blocks, whatever the cost model would choose."""
    text = linear(INT4.format(128), "float16", "float32").removesuffix("}") + "on sm90 { split_k = 4 } }"
    kernel, inputs = problem(place, text, M=rows, N=512 if place == "gpu" else 64, K=3584 if place == "gpu" else 1024)
    return kernel, kernel.prepare(w=inputs["w"]), inputs


def digests_of_calls(place):
    _, prepared, inputs = split_sum(place, 16)
    calls = 20 if place == "gpu" else 2
    return {hashlib.sha256(bytes(raw_bytes(prepared(inputs["x"]).cpu()))).hexdigest() for _ in range(calls)}


@pytest.mark.parametrize("place", ["sm90", GPU])
def test_calls_in_two_processes_give_the_same_bits(place):
    (here,) = digests_of_calls(place)
    script = "import runpy, sys; print(*runpy.run_path(sys.argv[1])['digests_of_calls'](sys.argv[2]))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    there = subprocess.check_output([sys.executable, "-c", script, __file__, place], env=environment, text=True)
    assert re.findall("[0-9a-f]{64}", there) == [here]


def new_stream(place):
    """It starts with a long wait, so that the work of several piles up and then runs at once."""
    if place != "gpu":
        return None
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
    return stream


def assert_each_got_its_own(place, outputs, kernel, prepared, inputs):
    if place == "gpu":
        torch.cuda.synchronize()
    for results, x in zip(outputs, inputs["x"].chunk(2), strict=True):
        alone = check(kernel, {"x": x, "w": inputs["w"]}, prepared=prepared)
        assert alone.plan.tensor_cores is None or alone.plan.tiling.split_k > 1
        assert results and all(torch.equal(each, alone.output) for each in results)


@pytest.mark.parametrize("place", ["sm90", GPU])
def test_two_streams_share_a_kernel(place):
    kernel, prepared, inputs = split_sum(place, 32)
    halves, outputs = inputs["x"].chunk(2), ([], [])
    prepared(halves[0])
    streams = new_stream(place), new_stream(place)
    for _ in range(100 if place == "gpu" else 1):
        for stream, x, results in zip(streams, halves, outputs):
            with torch.cuda.stream(stream):
                results.append(prepared(x))
    assert_each_got_its_own(place, outputs, kernel, prepared, inputs)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("own_streams", [False, True])
def test_two_threads_share_a_kernel_from_its_first_call(place, own_streams):
    kernel, prepared, inputs = split_sum(place, 32)
    start = threading.Barrier(2, timeout=120)

    def work(x):
        with torch.cuda.stream(new_stream(place) if own_streams else None):
            start.wait()
            return [prepared(x) for _ in range(2 if place == "sm90" else 100)]

    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(work, inputs["x"].chunk(2)))
    assert_each_got_its_own(place, outputs, kernel, prepared, inputs)
