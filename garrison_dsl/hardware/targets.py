"""Targets: their instructions, their budgets and the rates that the cost model uses."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from garrison_dsl.errors import error
from garrison_dsl.hardware.instructions import Instruction, fp8, integer, mma_below_a_byte, tensor_memory, wide
from garrison_dsl.hardware.vectors import SIMDGROUP, VectorSet, host_vectors

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    backend: Literal["cpu", "cuda", "metal"]
    capability: int = 0  # 90 for SM90
    arch: str = ""  # as nvcc spells it
    instructions: tuple[Instruction, ...] = field(default=(), repr=False)
    vectors: VectorSet | None = field(default=None, repr=False)  # on the CPU, None stands for the host's own
    has_tma: bool = False
    has_setmaxnreg: bool = False
    converts_fp8: bool = False
    float32_kernel: str = "simt"  # the path of a GEMM that none of the instructions can take
    fewest_packed: int = 2**16 + 1  # on the CPU and Metal, a B of fewer elements is read as stored
    flushes_subnormals: bool = False
    mean_bytes: int = 16  # of the running total and count from which `encode` takes a mean
    shared_bytes: int = 0  # of one SM; each resident CTA costs 1 KiB of it
    registers: int = 64 * KIB
    threads: int = 2048
    sm_count: int = 1  # this and the rates are a flagship's, until `target_of_gpu` puts a device's own here
    clocks_per_us: float = 1700
    dram_bytes_per_us: float = 1e6
    assembled_for: str = ""  # a later chip that is to run this target's code
    evidence: Literal["ran on hardware", "emulated", "assembled only"] = "emulated"

    @property
    def chip(self) -> str:
        """What the code is assembled for, as nvcc spells it."""
        return self.assembled_for or self.arch

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90


_AMPERE = wide("mma", 1024) + integer("mma", 2048)
_ADA = wide("mma", 256) + integer("mma", 1024) + fp8("mma", 512, accumulator_bits=14)
_HOPPER = wide("wgmma", 2048) + integer("wgmma", 4096) + fp8("wgmma", 4096, accumulator_bits=14)

_SM80 = Target("sm80", "cuda", 80, "sm_80", _AMPERE, shared_bytes=164 * KIB, sm_count=108, clocks_per_us=1400)
_SM86 = Target("sm86", "cuda", 86, "sm_86", wide("mma", 256) + integer("mma", 1024), shared_bytes=100 * KIB)
_ROWS = (
    Target("cpu", "cpu", float32_kernel="cpu", threads=1, evidence="ran on hardware"),
    replace(_SM80, dram_bytes_per_us=1.7e6),
    replace(_SM86, threads=1536, sm_count=82, dram_bytes_per_us=0.85e6),
    Target(
        name="sm89",
        backend="cuda",
        capability=89,
        arch="sm_89",
        instructions=_ADA,
        converts_fp8=True,
        shared_bytes=100 * KIB,
        threads=1536,
        sm_count=128,
        clocks_per_us=2500,
        dram_bytes_per_us=0.92e6,
    ),
    Target(
        name="sm90",
        backend="cuda",
        capability=90,
        arch="sm_90a",
        instructions=_HOPPER + wide("mma", 1280) + integer("mma", 2560),
        has_tma=True,
        has_setmaxnreg=True,
        converts_fp8=True,
        shared_bytes=228 * KIB,
        sm_count=132,
        dram_bytes_per_us=3.0e6,
        evidence="ran on hardware",
    ),
    Target(
        name="sm100",
        backend="cuda",
        capability=100,
        arch="sm_100a",
        instructions=tensor_memory(4096) + integer("tcgen05", 8192, "i8"),
        has_tma=True,
        has_setmaxnreg=True,
        converts_fp8=True,
        shared_bytes=228 * KIB,
        sm_count=148,
        dram_bytes_per_us=7.0e6,
    ),
    Target(
        name="sm120",
        backend="cuda",
        capability=120,
        arch="sm_120a",
        instructions=wide("mma", 256) + integer("mma", 1024) + mma_below_a_byte(1024) + fp8("mma", 1024),
        has_setmaxnreg=True,
        converts_fp8=True,
        shared_bytes=100 * KIB,
        threads=1536,
        sm_count=170,
        clocks_per_us=2400,
        dram_bytes_per_us=1.6e6,
    ),
    Target(
        name="metal",
        backend="metal",
        vectors=SIMDGROUP,
        float32_kernel="metal",
        flushes_subnormals=True,
        mean_bytes=88,
        shared_bytes=32 * KIB,
        threads=1024,
    ),
)
TARGETS = {row.name: row for row in _ROWS}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise error(f"unknown target '{name}'", f"use one of {', '.join(TARGETS)}")
    return TARGETS[name]


def vectors_of(target: Target) -> VectorSet:
    return target.vectors or host_vectors()


def target_of_capability(major: int, minor: int) -> Target | None:
    """Within a generation, a later chip runs the kernels of an earlier one. SM110 is of SM100's generation."""
    major = 10 if major == 11 else major
    rows = [row for row in TARGETS.values() if major * 10 <= row.capability <= major * 10 + minor]
    return rows[-1] if rows else None
