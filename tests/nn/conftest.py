from dataclasses import replace
from functools import partial

import pytest
import torch

from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.nn import weight


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def device(place, monkeypatch):
    """The device for `place`. For a CUDA target, layers on the CPU run its source in the emulator."""
    if place not in ("cpu", "gpu"):
        monkeypatch.setattr(weight, "Kernel", partial(weight.Kernel, emulated=replace(TARGETS[place], sm_count=3)))
    return "cuda" if place == "gpu" else "cpu"
