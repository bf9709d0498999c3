"""Where programs run: a torch device and its target, or the CPU standing in for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import torch

from garrison_dsl.backends import backend_of
from garrison_dsl.errors import error
from garrison_dsl.hardware.gpus import on_a_later_chip, target_of_gpu
from garrison_dsl.hardware.targets import TARGETS, Target
from garrison_dsl.plan.launch import Program
from garrison_dsl.toolchain import driver


@dataclass(frozen=True)
class Machine:
    device: torch.device
    target: Target

    @property
    def emulates(self) -> bool:
        return self.device.type == "cpu" and self.target.backend != "cpu"

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"emulated {self.target.name}" if self.emulates else self.device.type

    @property
    def is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @property
    def is_untried(self) -> bool:
        """Whether this is a real device of a kind that Garrison's kernels have never run on."""
        return self.target.evidence != "ran on hardware" and not self.emulates

    def load(self, program: Program) -> Callable[..., object]:
        """A function of the program's parameters and the number of CTAs."""
        return _load(program, self.target, self.emulates)


def machine_for(device: torch.device, wanted: Target | None = None) -> Machine:
    """Another target than the device's own is emulated on the CPU. A GPU can run an earlier one's code."""
    if wanted and device.type == "cpu":
        return Machine(device, wanted)
    own = _target_of(device)
    if wanted is None or wanted.name == own.name:
        return Machine(device, own)
    if not 0 < wanted.capability < own.capability or wanted.arch.endswith("a"):
        fix = f"use its own target, {own.name}, or emulate {wanted.name} on the CPU"
        raise error(f"{device} cannot run {wanted.name}'s code", fix)
    return Machine(device, on_a_later_chip(wanted, own))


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
    gpu = driver.gpu(torch.cuda.current_device() if device.index is None else device.index)
    if gpu is None:
        raise error(f"NVIDIA's driver does not know the device {device}", "move the tensors to one that it lists")
    target = target_of_gpu(gpu)
    if target is None:
        message = f"{gpu.name} is SM{gpu.capability}, and Garrison's targets are {', '.join(TARGETS)}"
        raise error(message, "move the tensors to the CPU or to a supported GPU")
    return target


@lru_cache(maxsize=4096)
def _load(program: Program, target: Target, emulates: bool) -> Callable[..., object]:
    backend = backend_of(target)
    return backend.emulate(program, target) if emulates else backend.load(program, target)
