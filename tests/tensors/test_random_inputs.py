import pytest
import torch
from support.values import format_of, kernel_of

from garrison_dsl.errors import Error
from garrison_dsl.tensors import bind_arguments, random_inputs, random_quantized

OWN = """
format planes[n, k] { hi: uint4[n, k]; lo: uint4[n, k]; s: float16[n]; decode bitcast(float8_e5m2, 16 * hi + lo) * s }
format powers[n, k] { q: int4[n, k]; s: uint8[n, k // 16]; decode q * bitcast(float8_e8m0fnu, s) }
"""
WITHOUT_ENCODE = "gptq(8) gptq_act gptq_carry bnb4_nested q4_k q6_k iq4_xs gguf_mxfp4 mxfp4_wide ct_nvfp4 planes powers"

ROUTED = """kernel f(x: float16[T, K], token: int32[M], offsets: int64[E + 1], w: int4[E, N, K], d: float32[N],
                     ids: int8[M], b: float16[2 * B, N], alpha: float32) -> y: float32[M, N] {
  y[m, n] = alpha * sum[k](x[token[m], k] * w[segment(offsets, m), n, k]) / d[n] + b[2 * ids[m] + 1, n]
}"""
SIZES = {"T": 9, "K": 33, "M": 100, "E": 8, "N": 20, "B": 3}


@pytest.mark.parametrize("name", WITHOUT_ENCODE.split())
def test_random_codes_decode_to_moderate_values(name):
    values = random_quantized(format_of(name, OWN)._ir, (2, 24, 300), seed=3).dequantize().abs()
    assert values.max() <= 1024 and 0.1 < values.median() < 10


def test_act_order_groups_are_shuffled_and_of_equal_size():
    for groups in random_quantized(format_of("gptq_act(4, 32)")._ir, (2, 8, 128)).fields["g_idx"]:
        assert groups.bincount().tolist() == [32] * 4 and not torch.equal(groups, groups.sort().values)


def test_each_argument_suits_its_use():
    kernel = kernel_of(ROUTED)
    inputs = random_inputs(kernel, SIZES, seed=5)
    assert bind_arguments(kernel, [], inputs).sizes == SIZES
    offsets = inputs["offsets"]
    assert (offsets[0], offsets[-1], offsets.diff().min()) == (0, 100, 0)
    assert set(inputs["token"].tolist()) == set(range(-1, 9))
    assert set(inputs["ids"].tolist()) == {-1, 0, 1, 2}
    assert inputs["d"].min() >= 0.5 and isinstance(inputs["alpha"], float)


def test_the_seed_decides_the_draw():
    first, again, other = (random_inputs(kernel_of(ROUTED), SIZES, seed)["x"] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_missing_size_is_named():
    with pytest.raises(Error, match="size T"):
        random_inputs(kernel_of(ROUTED), {name: size for name, size in SIZES.items() if name != "T"})


def test_a_format_that_needs_a_large_size():
    assert random_quantized(format_of("gptq(group = K // 128)")._ir, (4, 1024)).dequantize().isfinite().all()
