"""The default target. It comes from NVIDIA's driver, because importing torch takes seconds."""

from __future__ import annotations

import ctypes
import platform

from garrison_dsl.hardware.targets import TARGETS, Target, target_named, target_of_capability

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def choose_target(name: str | None) -> Target:
    return target_named(name) if name is not None else _first_gpu() or TARGETS["cpu"]


def _first_gpu() -> Target | None:
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return TARGETS["metal"]
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    return None if failed else target_of_capability(major.value, minor.value)
