"""The vector instructions of CPUs and of Apple's GPUs. A lane holds one column of the output."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from garrison_dsl.errors import error
from garrison_dsl.hardware.instructions import Carrier
from garrison_dsl.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, IntType

INT16 = IntType(16, signed=True)


@dataclass(frozen=True)
class Dot:
    """Multiplies the values in each lane's 32 bits of B by those in 32 bits of A, and adds them to the lane's sum."""

    name: str
    a_type: Carrier
    b_type: Carrier
    sum_bits: int = 32  # 16 where a lane has two short sums, which must be widened before they can overflow

    @property
    def k(self) -> int:
        return 32 // self.a_type.bits

    @property
    def sums_integers(self) -> bool:
        return isinstance(self.a_type, IntType)


@dataclass(frozen=True)
class VectorSet:
    name: str
    lanes: int  # of 32 bits
    registers: int
    dots: tuple[Dot, ...]  # the fastest first, and float32's last
    features: tuple[str, ...] = ()  # as Linux names them
    flags: tuple[str, ...] = ()  # of the C++ compiler
    evidence: Literal["ran on hardware", "emulated", "assembled only"] = "emulated"
    gemv_prefetches: bool = True  # off for AVX-512, where a Zen 4 streams up to a quarter faster without


def _float32(name: str) -> Dot:
    return Dot(name, FLOAT32, FLOAT32)


_AVX2_FEATURES, _AVX2_FLAGS = ("avx2", "fma", "f16c", "bmi2"), ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
_VNNI_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
_VNNI_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")
_VPDPBUSD, _VFMADD = Dot("vpdpbusd", INT8, UINT8), _float32("vfmadd231ps")

_ROWS = (  # the best first
    VectorSet(
        name="avx512-bf16",
        lanes=16,
        registers=32,
        dots=(_VPDPBUSD, Dot("vdpbf16ps", BFLOAT16, BFLOAT16), _VFMADD),
        features=(*_VNNI_FEATURES, "avx512_bf16"),
        flags=(*_VNNI_FLAGS, "-mavx512bf16"),
        evidence="ran on hardware",
        gemv_prefetches=False,
    ),
    VectorSet(
        name="avx512-vnni",
        lanes=16,
        registers=32,
        dots=(_VPDPBUSD, _VFMADD),
        features=_VNNI_FEATURES,
        flags=_VNNI_FLAGS,
        evidence="ran on hardware",
        gemv_prefetches=False,
    ),
    VectorSet(
        name="avx2",
        lanes=8,
        registers=16,
        dots=(Dot("vpmaddubsw", INT8, UINT8, sum_bits=16), Dot("vpmaddwd", INT16, INT16), _VFMADD),
        features=_AVX2_FEATURES,
        flags=_AVX2_FLAGS,
        evidence="ran on hardware",
    ),
    VectorSet(
        "neon-dot", 4, 32, (Dot("sdot", INT8, INT8), _float32("fmla")), ("asimddp",), ("-march=armv8.2-a+dotprod",)
    ),
    VectorSet("neon", 4, 32, (_float32("fmla"),), ("asimd",)),
    VectorSet("portable", 4, 16, (_float32("fma"),), evidence="ran on hardware"),
)
VECTOR_SETS = {row.name: row for row in _ROWS}

# A thread is a lane. The 16-bit rows are simdgroup matrices, whose sums are float32.
SIMDGROUP = VectorSet(
    name="simdgroup",
    lanes=1,
    registers=0,
    dots=(Dot("half", FLOAT16, FLOAT16), Dot("bfloat", BFLOAT16, BFLOAT16), _float32("fma")),
)


def host_vectors() -> VectorSet:
    """The best set that this CPU has, or the narrower one that GARRISON_CPU names."""
    offered = [row for row in _ROWS if _host_features().issuperset(row.features)]
    wanted = os.environ.get("GARRISON_CPU") or offered[0].name
    if VECTOR_SETS.get(wanted) not in offered:
        names = ", ".join(row.name for row in offered)
        raise error(f"GARRISON_CPU is '{wanted}', and this CPU has {names}", "name one of those, or unset it")
    return VECTOR_SETS[wanted]


@cache
def _host_features() -> frozenset[str]:
    if platform.system() == "Darwin":  # all Apple silicon has the dot products; Rosetta may lack AVX2
        return frozenset(("asimd", "asimddp") if platform.machine() == "arm64" else ())
    try:
        with Path("/proc/cpuinfo").open() as lines:
            listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return frozenset()
    return frozenset(listed.partition(":")[2].split())
