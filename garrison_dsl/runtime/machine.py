"""Where programs run: a torch device and its target, or the CPU standing in for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import torch

from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import TARGETS, Target
from garrison_dsl.ir.program import Program
from garrison_dsl.toolchain import build
from garrison_dsl.toolchain.launcher import ENTRY


@dataclass(frozen=True)
class Machine:
    device: torch.device
    target: Target

    @property
    def emulates(self) -> bool:
        return self.device.type == "cpu" and self.target.backend != "cpu"

    def load(self, program: Program) -> Callable[..., object]:
        """A function of the program's parameters and the number of blocks."""
        return _load(program, self.target, self.emulates)


def machine_for(device: torch.device, emulated: Target | None = None) -> Machine:
    if emulated is None:
        return Machine(device, _target_of(device))
    if device.type != "cpu":
        raise error(f"{emulated.name} is emulated on the CPU, but the tensors are on {device}", "move them to the CPU")
    return Machine(device, emulated)


@cache
def _target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return TARGETS["cpu"]
    if device.type == "mps":
        return TARGETS["metal"]
    if device.type != "cuda" or torch.version.hip:
        raise error(
            f"Garrison has no target for the device {device}",
            "move the tensors to the CPU, or to an NVIDIA or Apple GPU",
        )
    properties = torch.cuda.get_device_properties(device)
    capability = properties.major * 10 + properties.minor
    # Within a generation, a later chip runs the kernels of an earlier one once they are assembled for it.
    rows = [
        row for row in TARGETS.values() if row.capability // 10 == properties.major and row.capability <= capability
    ]
    if not rows:
        message = f"{properties.name} is SM{capability}, and Garrison's targets are {', '.join(TARGETS)}"
        raise error(message, "move the tensors to the CPU or to a supported GPU")
    arch = rows[-1].arch.replace(str(rows[-1].capability), str(capability))
    return replace(rows[-1], arch=arch, processors=properties.multi_processor_count)


@lru_cache(maxsize=4096)
def _load(program: Program, target: Target, emulates: bool) -> Callable[..., object]:
    if target.backend == "metal":
        from garrison_dsl.runtime import metal

        return metal.load(program, build.source_of(program, target), emulates)
    if emulates:
        from garrison_dsl.emulation import cuda

        return cuda.load(program, build.source_of(program, target), target.capability * 10)
    import tvm_ffi

    launch = tvm_ffi.load_module(str(build.library(program, target)))[ENTRY]
    return launch if target.backend == "cuda" else lambda *values: launch(*values, torch.get_num_threads())
