"""How a GEMM is cut up among blocks and threads."""

from __future__ import annotations

from dataclasses import dataclass

from garrison_dsl.hardware.instructions import Family
from garrison_dsl.plan.packing import PACKED_ROWS


@dataclass(frozen=True)
class Tiling:
    block_m: int
    block_n: int
    block_k: int
    consumers: int  # threads that compute
    stages: int = 1
    producers: int = 0  # threads that copy
    family: Family | None = None
    ctas_per_sm: int = 1  # blocks on one multiprocessor
    pair_table: bool = False  # two codes at a time are looked up in shared memory
    k_slices: int = 1  # of consumers, which take the steps in turn and then add up their sums
    # The last two are arguments of the launch: changing them compiles nothing.
    split_k: int = 1  # the most blocks that share a tile
    ctas: int = 0

    @property
    def threads(self) -> int:
        return self.consumers + self.producers

    @property
    def slice_threads(self) -> int:
        return self.consumers // self.k_slices

    @property
    def warpgroups(self) -> int:
        """The warpgroups of a team."""
        return self.slice_threads // 128

    @property
    def mma_tiles(self) -> int:
        """The 64-column tiles that each warpgroup computes."""
        return self.block_n // PACKED_ROWS // self.warpgroups

    def __str__(self) -> str:
        text = f"block_m={self.block_m} block_n={self.block_n} block_k={self.block_k} threads={self.threads}"
        if self.family is None:
            return text
        text += " pair_table" * self.pair_table + f" k_slices={self.k_slices}" * (self.k_slices > 1)
        return f"{self.family} {text} stages={self.stages} ctas_per_sm={self.ctas_per_sm} split_k={self.split_k}"


@dataclass(frozen=True)
class Estimate:
    microseconds: float
    limit: str  # the resource that takes longest
