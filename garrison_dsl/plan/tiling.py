"""How a GEMM is cut up among CTAs and threads."""

from __future__ import annotations

from dataclasses import dataclass, replace

from garrison_dsl.hardware.instructions import Family
from garrison_dsl.plan.packing import PACKED_ROWS

WARP, WARPGROUP = 32, 128


@dataclass(frozen=True)
class Tiling:
    block_m: int
    block_n: int
    block_k: int
    consumers: int  # threads that multiply
    stages: int = 1
    producers: int = 0  # threads that load
    family: Family | None = None
    ctas_per_sm: int = 1
    pair_table: bool = False  # two codes at a time are looked up in shared memory
    k_slices: int = 1  # sliced-K: groups of consumers take alternate K tiles, and then add up their accumulators
    # The last two are arguments of the launch: changing them compiles nothing.
    split_k: int = 1  # the most CTAs that share an output tile
    ctas: int = 0  # the most CTAs of the launch; 0 stands for all that fit the device

    @property
    def compiled(self) -> Tiling:
        """The part of the tiling that the compiled kernel depends on."""
        return replace(self, split_k=1, ctas=0)

    @property
    def threads(self) -> int:
        return self.consumers + self.producers

    @property
    def slice_threads(self) -> int:
        return self.consumers // self.k_slices

    @property
    def warpgroups(self) -> int:
        """The warpgroups of one K slice."""
        return self.slice_threads // WARPGROUP

    @property
    def mma_tiles(self) -> int:
        """The 64-column tiles that each warpgroup computes of one product."""
        return self.block_n // PACKED_ROWS // self.warpgroups

    def __str__(self) -> str:
        text = f"block_m={self.block_m} block_n={self.block_n} block_k={self.block_k} threads={self.threads}"
        if self.family is None:
            return text
        if self.pair_table:
            text += " pair_table"
        if self.k_slices > 1:
            text += f" k_slices={self.k_slices}"
        return f"{self.family} {text} stages={self.stages} ctas_per_sm={self.ctas_per_sm} split_k={self.split_k}"


@dataclass(frozen=True)
class Estimate:
    microseconds: float
    limit: str  # the resource that takes longest
