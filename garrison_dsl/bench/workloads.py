"""The standard benchmark: what is multiplied, and at which sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

SHAPES = ((4096, 4096), (28672, 4096), (4096, 14336))  # N, K: the projections of an 8-billion-parameter model
ROWS = (1, 16, 64, 256, 4096)
CELLS = tuple({"M": rows, "N": columns, "K": depth} for columns, depth in SHAPES for rows in ROWS)


@dataclass(frozen=True)
class Workload:
    """bfloat16 activations times one weight format. `humming` is that library's name for the same format."""

    format: str
    humming: Mapping[str, object] | None = None

    @property
    def text(self) -> str:
        signature = f"linear(x: bfloat16[M, K], w: {self.format}[N, K]) -> y: bfloat16[M, N]"
        return f"use std.mx; use std.scaled; use std.bnb\nkernel {signature} {{ y[m, n] = sum[k](x[m, k] * w[n, k]) }}"


WORKLOADS = {
    "int4": Workload("int4_group", {"dtype": "int4", "group_size": 128}),
    "mxfp4": Workload("mxfp4", {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}),
}
DEFAULT_WORKLOADS = ("int4", "mxfp4")
