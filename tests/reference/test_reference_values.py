"""The reference against plain torch, on the example kernels of the language and on its corners."""

import pytest
import torch
from support.values import format_of, kernel_of
from torch.nn import functional

from garrison_dsl.errors import Error
from garrison_dsl.reference import reference, sums
from garrison_dsl.tensors import QuantizedTensor, bind_arguments, chunks, random_inputs

SIZES = {"M": 13, "N": 40, "K": 100, "B": 2, "T": 7, "J": 3, "E": 5}


def rows(table, ids):
    """`table[ids]`, with zeros for -1."""
    return torch.cat([table, torch.zeros_like(table[:1])])[ids.long()]


def grouped(x, token, offsets, w):
    ends = offsets.long().tolist()
    return torch.cat([rows(x, token[ends[e] : ends[e + 1]]) @ w[e].T for e in range(len(w))])


CASES = {
    "linear": (
        "(x: bfloat16[M, K], w: mxfp4[N, K]) -> y: bfloat16[M, N] { y[m, n] = sum[k](x[m, k] * w[n, k]) }",
        lambda x, w: x @ w.T,
    ),
    "input_grad": (
        "(dy: bfloat16[M, N], w: bnb4[N, K]) -> dx: bfloat16[M, K] { dx[m, k] = sum[n](dy[m, n] * w[n, k]) }",
        lambda dy, w: dy @ w,
    ),
    "fused": (
        """(x: float16[B, M, K], w: awq(64)[N, K], b: float16[N], r: float16[B, M, N], alpha: float32)
        -> y: float16[B, M, N] { y[i, m, n] = gelu(alpha * sum[k](x[i, m, k] * w[n, k]) + b[n]) + r[i, m, n] }""",
        lambda x, w, b, r, alpha: functional.gelu(alpha * x @ w.T + b) + r,
    ),
    "a8w4": (
        """(x: bfloat16[M, K], w: mxfp4[N, K]) -> y: bfloat16[M, N] {
          let xq: fp8_row[m, k] = x[m, k]
          y[m, n] = sum[k](xq[m, k] * w[n, k])
        }""",
        lambda x, w: format_of("fp8_row").quantize(x).dequantize().double() @ w.T,
    ),
    "swiglu": (
        """(x: mxfp8[M, K], w: mxfp4[2 * N, K]) -> y: mxfp8[M, N] {
          let gate = sum[k](x[m, k] * w[2 * n, k]); let up = sum[k](x[m, k] * w[2 * n + 1, k])
          y[m, n] = silu(gate) * clamp(up, -7, 7)
        }""",
        lambda x, w: functional.silu(x @ w[::2].T) * (x @ w[1::2].T).clamp(-7, 7),
    ),
    "grouped": (
        """(x: bfloat16[T, K], token: int32[M], offsets: int32[E + 1], w: fp8_block[E, N, K]) -> y: bfloat16[M, N] {
          y[m, n] = sum[k](x[token[m], k] * w[segment(offsets, m), n, k])
        }""",
        grouped,
    ),
    "gathered": (
        """(x: float16[T, K], ids: int32[T, J], p: float32[T, J], w: mlx[E, N, K]) -> y: float16[T, J, N] {
          y[t, j, n] = p[t, j] * sum[k](x[t, k] * w[ids[t, j], n, k])
        }""",
        lambda x, ids, p, w: p[..., None] * torch.einsum("tk,tjnk->tjn", x, rows(w, ids)),
    ),
    "batched_with_scattered_factors": (
        """(x: int8[B, K, M], w: float32[B, K, N], d: float32[K], c: float32[M]) -> y: float32[B, M, N] {
          y[b, m, n] = sum[k](-w[b, k, n] / (d[k] / 3) * c[m] * x[b, k, m]) + n % 3
        }""",
        lambda x, w, d, c: -3 * torch.einsum("bkm,bkn,k,m->bmn", x, w, 1 / d, c) + torch.arange(40) % 3,
    ),
    "vector": (
        "(x: float32[K], p: int32[K], w: q4_k[N, K]) -> y: float32[N] { y[n] = sum[k](x[p[k]] * w[n, k]) }",
        lambda x, p, w: w @ rows(x, p),
    ),
    "rounded_let": (
        """(x: float32[M, K], w: float16[N, K]) -> y: float32[M, N] {
          let h: int8[m, k] = 64 * x[m, k]
          y[m, n] = sum[k](h[m, k] * w[n, k])
        }""",
        lambda x, w: (64 * x).round().clamp(-128, 127) @ w.T,
    ),
}


def as_double(value):
    if isinstance(value, QuantizedTensor):
        return value.dequantize().double()
    return value.double() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("small_chunks", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_matches_torch(name, small_chunks, monkeypatch):
    text, function = CASES[name]
    kernel = kernel_of(f"kernel {name}{text}")
    inputs = random_inputs(kernel, SIZES, seed=1)
    expected = function(**{name: as_double(value) for name, value in inputs.items()})
    if small_chunks:
        monkeypatch.setattr(chunks, "chunk_size", lambda device: 450)
        monkeypatch.setattr(sums, "_BLOCK_ELEMENTS", 1500)
    # `dequantize` rounds each weight to float32, and the reference does not.
    tolerance = 3e-7 * float(expected.abs().max())
    torch.testing.assert_close(reference(kernel, bind_arguments(kernel, [], inputs)), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("empty", ["M", "T", "E", "K"])
def test_an_empty_size_gives_zeros(empty):
    kernel, sizes = kernel_of(f"kernel f{CASES['grouped'][0]}"), SIZES | {empty: 0}
    result = reference(kernel, bind_arguments(kernel, [], random_inputs(kernel, sizes)))
    assert torch.equal(result, torch.zeros(sizes["M"], 40, dtype=torch.float64))


def test_rows_outside_every_segment_and_ids_out_of_range_read_zero():
    kernel = kernel_of(f"kernel f{CASES['grouped'][0]}")
    inputs = random_inputs(kernel, SIZES | {"M": 6, "E": 3})
    inputs |= {"offsets": torch.tensor([1, 1, 3, 5]).int(), "token": torch.tensor([0, 1, 7, -3, 6, 2]).int()}
    assert reference(kernel, bind_arguments(kernel, [], inputs)).any(1).tolist() == [0, 1, 0, 0, 1, 0]


def test_every_argument_is_needed():
    kernel = kernel_of(f"kernel f{CASES['linear'][0]}")
    bound = bind_arguments(kernel, [torch.zeros(2, 8).bfloat16()], {}, {"N": 4, "K": 8}, {"w": (4, 8)})
    with pytest.raises(Error, match="'w' is missing"):
        reference(kernel, bound)
