from fractions import Fraction

import pytest
import torch
from emulation.cuda_kernels import kernel

HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def words(expressions, *inputs, **options):
    """Each expression of the uints a, b and c, which hold the bits of one element of each input. A lane per element."""
    count = len(inputs[0])
    padded = [torch.cat([bits.view(torch.int32), torch.zeros(-count % 32, dtype=torch.int32)]) for bits in inputs]
    stores = "".join(f"gq_st_global_b32(out, {i} * count + i, {text});" for i, text in enumerate(expressions))
    reads = ", ".join(f"{name} = gq_ld_global_b32(in, {i} * count + i)" for i, name in enumerate("abc"[: len(inputs)]))
    body = f"for (int i = lane; i < count; i += 32) {{ uint {reads}; {stores} }}"
    out = torch.zeros(len(expressions), len(padded[0]), dtype=torch.int32)
    kernel("const uint* in, uint* out, int count", body, **options)(torch.stack(padded), out, out.shape[1], 1)
    return out[:, :count]


def as_words(*values):
    return torch.tensor(values, dtype=torch.int64).int()


def every_value(dtype):
    codes = torch.arange(256**dtype.itemsize)
    return codes.to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)


def values_and_ties(dtype):
    values = every_value(dtype).double()
    ordered = values[values.isfinite()].sort().values
    ties = ((ordered[1:] + ordered[:-1]) / 2).float()
    beyond = torch.tensor([65519.99, 65520, 3.4e38, -1e9, 1e-45])
    return torch.cat([values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), beyond])


def assert_same(actual, expected):
    actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize(("name", "dtype"), [*HALVES.items(), *FP8.items()])
def test_narrowing_rounds_as_torch_does(name, dtype):
    x = values_and_ties(dtype)
    (pairs,) = words([f"gq_cvt_{name}x2(gq_as_float(a), gq_as_float(b))"], x, -x)
    if name in FP8:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    low, high = pairs.view(dtype).view(len(x), -1).T[:2]
    assert_same(low, x.to(dtype))
    assert_same(high, (-x).to(dtype))


def test_every_float16_widens():
    (wide,) = words(["gq_as_bits(gq_from_float16(a))"], torch.arange(1 << 16, dtype=torch.int32))
    assert_same(wide.view(torch.float32), every_value(torch.float16))


def rounded_once(exact, dtype):
    info = torch.finfo(dtype)
    step = Fraction(info.smallest_normal) * Fraction(info.eps)
    while abs(exact) >= step * 2 / Fraction(info.eps):
        step *= 2
    return float(round(exact / step) * step)


@pytest.mark.parametrize(("name", "dtype"), HALVES.items())
def test_packed_fma_rounds_once(name, dtype):
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, 600, generator=generator)
    a[:200] *= info.smallest_normal
    c[:200] *= info.smallest_normal
    # These products are ties, which only the tiny addend breaks.
    a[-2:], b[-2:], c[-2:] = 1 + info.eps, 1.5, torch.tensor([-1, 1]) * info.smallest_normal * info.eps
    a, b, c = a.to(dtype), b.to(dtype), c.to(dtype)
    exact = [Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in zip(a.tolist(), b.tolist(), c.tolist())]
    (actual,) = words([f"gq_fma_{name}x2(a, b, c)"], a.view(torch.int32), b.view(torch.int32), c.view(torch.int32))
    assert actual.view(dtype).tolist() == [rounded_once(value, dtype) for value in exact]


def test_bit_operations():
    expected = {
        "gq_lop3_and_or(a, 0x0f0f0f0f, 0x40004000)": 0x4302_4100,
        "gq_prmt(a, b, 0x7140)": 0x7791_4400,
        "gq_prmt(a, b, 0xffff9a31)": 0xFF00_B391,
        "gq_splat(a, 0)": 0x9100_9100,
        "gq_splat(a, 1)": 0xB322_B322,
        "gq_shf_r(a, b, 8)": 0x44B3_2291,
    }
    actual = words(list(expected), as_words(0xB322_9100), as_words(0x7766_5544))
    assert actual.flatten().tolist() == as_words(*expected.values()).tolist()


def test_extremes_keep_nan_and_order_zeros():
    a, b = torch.tensor([1, torch.nan, 2, -0.0, 0.0]), torch.tensor([-3, 1, torch.nan, 0.0, -0.0])
    expressions = [f"gq_as_bits(gq_{name}(gq_as_float(a), gq_as_float(b)))" for name in ("max", "min")]
    largest, smallest = words(expressions, a, b).view(torch.float32)
    assert_same(largest, torch.tensor([1, torch.nan, torch.nan, 0.0, 0.0]))
    assert_same(smallest, torch.tensor([-3, torch.nan, torch.nan, -0.0, -0.0]))


def test_lanes_exchange_values():
    x = torch.randint(1 << 20, (32,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    expected = {
        "gq_shfl_sync(a, 31 - lane)": x.flip(0),
        "gq_warp_prefix_sum(a)": x.cumsum(0),
        "gq_vote_popc(a & 1)": (x % 2).sum().expand(32),
        "uint(gq_subwarp_max(float(a), 8))": x.view(4, 8).amax(1).repeat_interleave(8),
        "gq_movmatrix_trans(a)": x.view(torch.int16).view(8, 8).T.flatten().view(torch.int32),
    }
    assert words(list(expected), x).tolist() == [row.tolist() for row in expected.values()]


def test_products_are_rounded_when_fusing_is_off():
    x = torch.tensor([1 + 2.0**-12])
    (result,) = words(["gq_as_bits(gq_as_float(a) * gq_as_float(b) - 1.f)"], x, x, fuses=False)
    assert result.view(torch.float32) == x * x - 1


def test_the_order_of_operands_is_that_of_the_asm_text():
    swapped = """GQ_FN uint swapped(float low, float high) {
      uint pair;
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(high), "f"(low));
      return pair;
    }"""
    (pair,) = words(["swapped(1.f, 2.f)"], as_words(0), prelude=swapped)
    assert pair.view(torch.float16).tolist() == [2, 1]
