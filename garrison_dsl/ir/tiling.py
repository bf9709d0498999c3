"""How a GEMM is cut up among blocks and threads."""

from __future__ import annotations

from dataclasses import dataclass

from garrison_dsl.hardware.instructions import Family
from garrison_dsl.ir.packing import BLOB_ROWS


@dataclass(frozen=True)
class Tiling:
    block_m: int
    block_n: int
    block_k: int
    consumers: int  # threads that compute
    stages: int = 1
    producers: int = 0  # threads that copy
    family: Family | None = None
    resident: int = 1  # blocks on one multiprocessor
    pair_table: bool = False  # two codes at a time are looked up in shared memory
    teams: int = 1  # of consumers, which take the steps in turn and then add up their sums
    # The last two are arguments of the launch: changing them compiles nothing.
    split_k: int = 1  # the most blocks that share a tile
    blocks: int = 0

    @property
    def threads(self) -> int:
        return self.consumers + self.producers

    @property
    def team_threads(self) -> int:
        return self.consumers // self.teams

    @property
    def groups(self) -> int:
        """The warpgroups of a team."""
        return self.team_threads // 128

    @property
    def reps(self) -> int:
        """The 64-column tiles that each warpgroup computes."""
        return self.block_n // BLOB_ROWS // self.groups

    def __str__(self) -> str:
        text = f"block_m={self.block_m} block_n={self.block_n} block_k={self.block_k} threads={self.threads}"
        if self.family is None:
            return text
        text += " pair_table" * self.pair_table + f" teams={self.teams}" * (self.teams > 1)
        return f"{self.family} {text} stages={self.stages} resident={self.resident} split_k={self.split_k}"


@dataclass(frozen=True)
class Estimate:
    microseconds: float
    limit: str  # the resource that takes longest
