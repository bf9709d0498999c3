"""The standard benchmark: what is multiplied, at which sizes, and beside which libraries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

SHAPES = ((4096, 4096), (28672, 4096), (4096, 14336))  # N, K: the projections of an 8-billion-parameter model
ROWS = (1, 16, 64, 256, 4096)
CELLS = tuple({"M": m, "N": n, "K": k} for n, k in SHAPES for m in ROWS)
DEEPSEEK_SHAPES = ((2112, 7168), (24576, 1536), (7168, 16384))
DEEPSEEK_CELLS = tuple({"M": m, "N": n, "K": k} for n, k in DEEPSEEK_SHAPES for m in (16, 128, 512, 4096))
_THREE_ROWS = tuple(cell for cell in CELLS if cell["M"] in (1, 64, 4096))
_SQUARE = ({"M": 4096, "N": 4096, "K": 4096},)

_KERNELS = {
    "linear": "(x: {x}[M, K], w: {w}[N, K]) -> y: bfloat16[M, N] {{ y[m, n] = sum[k](x[m, k] * w[n, k]) }}",
    "rounded": """(x: {x}[M, K], w: {w}[N, K]) -> y: bfloat16[M, N] {{
      let a: q8_0[m, k] = x[m, k]
      y[m, n] = sum[k](a[m, k] * w[n, k]) }}""",
    "quantizing": """(x: bfloat16[M, K], w: {w}[N, K]) -> y: bfloat16[M, N] {{
      let a: {x}[m, k] = x[m, k]
      y[m, n] = sum[k](a[m, k] * w[n, k]) }}""",
    "input_grad": "(x: {x}[M, N], w: {w}[N, K]) -> y: bfloat16[M, K] {{ y[m, k] = sum[n](x[m, n] * w[n, k]) }}",
    "experts": """(x: {x}[M, K], ids: int32[M, J], w: {w}[E, N, K]) -> y: bfloat16[M, J, N] {{
      y[m, j, n] = sum[k](x[m, k] * w[ids[m, j], n, k]) }}""",
    "gated": """(x: {x}[M, K], w: {w}[2 * N, K]) -> y: bfloat16[M, N] {{
      y[m, n] = silu(sum[k](x[m, k] * w[n, k])) * sum[k](x[m, k] * w[N + n, k]) }}""",
    "transposed": "(x: {x}[K, M], w: {w}[N, K]) -> y: bfloat16[M, N] {{ y[m, n] = sum[k](x[k, m] * w[n, k]) }}",
    "weight_grad": "(x: {x}[K, M], w: {w}[K, N]) -> y: bfloat16[M, N] {{ y[m, n] = sum[k](x[k, m] * w[k, n]) }}",
    "accumulate": """(x: {x}[M, K], w: {w}[N, K], c: float32[M, N]) -> y: float32[M, N] {{
      y[m, n] = c[m, n] + sum[k](x[m, k] * w[n, k]) }}""",
    "low_rank": """(x: {x}[M, K], w: {w}[N, K], d: bfloat16[M, R], up: bfloat16[N, R]) -> y: bfloat16[M, N] {{
      y[m, n] = sum[k](x[m, k] * w[n, k]) + sum[r](d[m, r] * up[n, r]) }}""",
}


@dataclass(frozen=True)
class Workload:
    weights: str
    peers: tuple[str, ...]  # on CUDA
    activations: str = "bfloat16"
    form: str = "linear"  # a key of `_KERNELS`
    cells: Sequence[Mapping[str, int]] = CELLS
    prepares: bool = True  # otherwise the weights change from call to call, as a gradient's operands do
    is_held_to_sm80: bool = False  # Garrison runs SM80's code on a later GPU, so Humming takes its tilings for an A100

    @property
    def text(self) -> str:
        kernel = _KERNELS[self.form].format(x=self.activations, w=self.weights)
        return f"use std.mx; use std.scaled; use std.bnb; use std.gguf; use std.affine\nkernel {self.form}{kernel}"


WORKLOADS = {
    "int4": Workload("int4_group", ("Humming", "torch int4", "GemLite")),
    "mxfp4": Workload("mxfp4", ("Humming", "GemLite")),
    "nvfp4": Workload("nvfp4", ("Humming", "GemLite")),
    "gptq": Workload("gptq", ()),
    "nf4": Workload("bnb4", ("bitsandbytes",)),
    "nf4-grad": Workload("bnb4", ("bitsandbytes",), form="input_grad"),
    "fp8": Workload("fp8_row", ("_scaled_mm", "Humming"), "fp8_row"),
    "fp8-block": Workload("fp8_block", ("DeepGEMM", "_scaled_mm", "Humming"), "fp8_group"),
    "deepseek": Workload("fp8_block", ("DeepGEMM", "_scaled_mm", "Humming"), "fp8_group", cells=DEEPSEEK_CELLS),
    "fp8-int4": Workload("int4_group", ("Humming",), "fp8_row"),
    "fp8-mxfp4": Workload("mxfp4", ("Humming",), "fp8_row"),
    "fp8-dynamic": Workload("fp8_row", ("Humming",), "fp8_row", "quantizing", _THREE_ROWS),
    "fp8-int4-dynamic": Workload("int4_group", ("Humming",), "fp8_row", "quantizing", _THREE_ROWS),
    "experts": Workload(
        "int4_group",
        ("Humming",),
        form="experts",
        cells=[{"M": tokens, "J": 8, "E": 128, "N": 1536, "K": 2048} for tokens in (1, 16, 256, 4096)],
    ),
    "gated": Workload(
        "int4_group", ("Humming",), form="gated", cells=[{"M": rows, "N": 14336, "K": 4096} for rows in ROWS]
    ),
    "low-rank": Workload(
        "int4_group", (), form="low_rank", cells=[{"M": rows, "N": 14336, "K": 4096, "R": 32} for rows in (16, 4096)]
    ),
    "bf16-nt": Workload("bfloat16", (), cells=_SQUARE, prepares=False),
    "bf16-nn": Workload("bfloat16", (), form="input_grad", cells=_SQUARE, prepares=False),
    "bf16-tt": Workload("bfloat16", (), form="transposed", cells=_SQUARE, prepares=False),
    "bf16-tn": Workload("bfloat16", (), form="weight_grad", cells=_SQUARE, prepares=False),
    "fp8-wgrad": Workload(
        "fp8_group",
        ("DeepGEMM",),
        "fp8_group",
        form="accumulate",
        cells=[{"M": n, "N": k, "K": 8192} for n, k in SHAPES],
        prepares=False,
    ),
}
# Each call rounds its activations to 8 bits, as ggml does. `all` stands for these too, on the CPU alone.
GGUF_WORKLOADS = {name: Workload(name, (), form="rounded") for name in ("q4_0", "q4_k", "q8_0")}
DEFAULT_WORKLOADS = ("int4", "mxfp4")
