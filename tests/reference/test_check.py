"""`Kernel.check` and `PreparedKernel.check`, as users call them."""

import gc

import pytest
import torch
from support.checking import GPU, USES, kernel_on, linear, moved

import garrison_dsl as gq
from garrison_dsl.tensors import random_inputs

SIZES = {"M": 16, "N": 64, "K": 16384}


def dense(value):
    return value.dequantize() if isinstance(value, gq.QuantizedTensor) else value.float()


@pytest.mark.parametrize(("x", "w"), [("fp8_row", "fp8_row"), ("bfloat16", "bnb4"), ("float16", "awq")])
def test_another_library_is_held_to_the_spec(x, w):
    kernel = gq.loads(linear(w, x)).kernel()
    inputs = random_inputs(kernel._ir, SIZES)
    carrier = torch.float16 if x == "float16" else torch.bfloat16
    a, b = (dense(each).to(carrier).float() for each in inputs.values())
    assert kernel.check((a @ b.T).bfloat16(), **inputs) is None
    for wrong in (torch.zeros(16, 64), a[:, 512:] @ b[:, 512:].T):
        with pytest.raises(gq.Error, match=r"the output of 'linear' is wrong: .* the first is \[0, \d+\]"):
            kernel.check(wrong.bfloat16(), *inputs.values())


def test_a_plain_argument_may_not_be_narrowed():
    kernel = gq.loads(linear("float32", "float32", "float32")).kernel()
    x, w = random_inputs(kernel._ir, {**SIZES, "K": 512}).values()
    kernel.check(x @ w.T, x, w)
    with pytest.raises(gq.Error, match="is wrong"):
        kernel.check(x.half().float() @ w.T, x, w)


@pytest.mark.parametrize("place", ["cpu", "sm90", GPU])
def test_a_prepared_kernel_checks_against_the_original_weights(place):
    kernel = kernel_on(place, linear("mxfp4"))
    x, w = moved(random_inputs(kernel._ir, {"M": 5, "N": 64, "K": 128}), place).values()
    layer = kernel.prepare(w=w)
    y, copy = layer(x), w.to(w.device)
    layer.check(y, x)
    kernel.prepare(w=layer.tensors["w"]).check(y, x=x)
    with pytest.raises(gq.Error, match="is wrong"):
        layer.check(y.flip(0), x)
    del w
    gc.collect()
    layer.check(y, x, w=copy)
    if place == "cpu":
        layer.check(y, x)
    else:
        with pytest.raises(gq.Error, match=r"(?s)has been freed.*w=w"):
            layer.check(y, x)


def test_a_prepared_number_and_an_argument_named_output():
    text = "kernel f(output: float32[N], a: float32) -> y: float32[N] { y[n] = a * output[n] }"
    layer, values = gq.loads(text).kernel().prepare(a=3.0), torch.arange(5.0)
    layer.check(3 * values, output=values)
    with pytest.raises(gq.Error, match=r"the first is \[1\]: got 2, expected 3"):
        layer.check(2 * values, values)


def test_sums_that_cancel_cannot_be_checked():
    kernel, spec = gq.loads(linear("bnb4")).kernel(), gq.loads(USES)
    half = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    x, w = torch.ones(2, 128).bfloat16(), spec.format("bnb4").quantize(torch.cat([half, half * 1.00001], 1))
    x[:, 64:] = -1
    with pytest.raises(gq.Error, match="cannot be checked on these arguments: the error bound is too wide"):
        kernel.check(kernel.reference(x, w).bfloat16(), x, w)


@pytest.mark.parametrize(
    "output", [None, 1.0, torch.zeros(2, 8), torch.zeros(8, 2).bfloat16(), torch.zeros(2, 8).bfloat16().to_sparse()]
)
def test_what_is_not_an_output(output):
    kernel = gq.loads(linear("bfloat16")).kernel()
    with pytest.raises(gq.Error, match=r"must be bfloat16\[2, 8\]"):
        kernel.check(output, torch.ones(2, 4).bfloat16(), torch.ones(8, 4).bfloat16())


@pytest.mark.parametrize(("rows", "depth"), [(0, 4), (2, 0)])
def test_empty_sizes(rows, depth):
    kernel = gq.loads(linear("bfloat16")).kernel()
    x, w = torch.ones(rows, depth).bfloat16(), torch.ones(8, depth).bfloat16()
    assert kernel.check(x @ w.T, x, w) is None
