"""Integer arithmetic is exact or refused, and its simplified text means what it says."""

import random

import pytest
import torch
from support.checking import check, kernel_on

from garrison_dsl.errors import Error
from garrison_dsl.ir.expr import Index, Int, constant, op, substitute
from garrison_dsl.ir.lowered import Axis
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.ir.text import show
from garrison_dsl.language import check_format_at, check_kernel_at, loads_module

PAIR = "format pair[n] { p: int32[n]; q: int32[n]; decode p * q }"


def kernel(value, a="int32"):
    text = f"{PAIR} kernel f(a: {a}[N], b: int32[N]) -> y: float32[N] {{ y[n] = {value} }}"
    return loads_module(text).kernels["f"]


@pytest.mark.parametrize(
    ("value", "a"),
    [
        ("a[n] * a[n] * b[n]", "int32"),
        ("a[n] * a[n]", "uint32"),
        ("a[n] + 1", "int64"),
        ("a[n] * b[n]", "pair"),
        ("max(a[n] * b[n], 0) // 2 * 8", "int32"),
        ("extract(a[n], 0, 40) * b[n]", "int64"),
    ],
)
def test_what_could_wrap_is_refused(value, a):
    with pytest.raises(Error, match="may not fit int64") as raised:
        kernel(value, a)
    assert raised.value.diagnostics[0].span.column > 100


@pytest.mark.parametrize(
    ("value", "a"),
    [
        ("a[n] * b[n] + b[n]", "int32"),
        ("1.0 * a[n] * a[n]", "int64"),
        ("int32(a[n]) * b[n]", "int64"),
        ("a[n] % 7 * b[n] + (a[n] >= 0)", "int64"),
        ("clamp(a[n], -9, 9) * b[n]", "int64"),
        ("b[2 * a[n] + 1]", "int64"),
    ],
)
def test_what_cannot_wrap_is_accepted(value, a):
    assert kernel(value, a).name == "f"


def test_indices_count_once_their_sizes_are_known():
    powers = kernel("n * n * n * n * b[n]")
    check_kernel_at(powers, {"N": 200})
    with pytest.raises(Error, match=r"N = 300, the integer n \* n .* may not fit"):
        check_kernel_at(powers, {"N": 300})
    format = loads_module("format f[n] { q: int32[n]; decode n * n * n * n * q }").format("f")
    check_format_at(format, (200,))
    with pytest.raises(Error, match="may not fit"):
        check_format_at(format, (300,))


@pytest.mark.parametrize("place", ["cpu", "sm80"])
def test_the_product_in_a_sum_is_real(place):
    text = """kernel f(x: bfloat16[M, K], w: int8[N, K], s: int32[N, K]) -> y: float32[M, N] {
      y[m, n] = sum[k](x[m, k] * w[n, k] * s[n, k] * s[n, k] * s[n, k]) }"""
    gemm = kernel_on(place, text)
    w, s = torch.full((8, 16), 2, dtype=torch.int8), torch.full((8, 16), 1 << 30, dtype=torch.int32)
    output = check(gemm, {"x": torch.ones(2, 16).bfloat16(), "w": w, "s": s}, ["w", "s"]).output
    assert (output == 2.0**95).all()


K = Axis("k", Int(64))


def test_a_constant_leads_what_is_taken_from_it():
    assert show(simplify(1 - K % 2)) == "1 - k % 2"


def random_integer(generator, depth):
    if not depth:
        return generator.choice([K, K, Int(generator.randint(-3, 5))])
    name, left = generator.choice(["+", "-", "-", "*", "neg", "//", "%", "<"]), random_integer(generator, depth - 1)
    if name in ("//", "%"):
        return op(name, left, generator.choice([2, 3, 8]))
    return op(name, left) if name == "neg" else op(name, left, random_integer(generator, generator.randrange(depth)))


def test_simplified_text_reads_back_to_the_same_values():
    generator = random.Random(0)
    for _ in range(200):
        expr = random_integer(generator, 4)
        text = show(simplify(expr))
        read = loads_module(f"format f[k] {{ q: int8[k]; decode {text} }}").format("f").decode
        for k in map(Int, (0, 1, 6, 29, 63)):
            assert constant(substitute(read, {Index("k"): k})) == constant(substitute(expr, {K: k})), text
