"""One backend for each kind of device: how a program becomes its source, and how that is built, loaded or emulated."""

from __future__ import annotations

from garrison_dsl.backends.base import Backend
from garrison_dsl.backends.cpu import Cpu
from garrison_dsl.backends.cuda import Cuda
from garrison_dsl.backends.metal import Metal
from garrison_dsl.hardware.targets import Target

CUDA, METAL, CPU = Cuda(), Metal(), Cpu()
_BACKENDS: dict[str, Backend] = {"cuda": CUDA, "metal": METAL, "cpu": CPU}


def backend_of(target: Target) -> Backend:
    return _BACKENDS[target.backend]
