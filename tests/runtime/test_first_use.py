"""A target that has never met its hardware checks itself. The emulator stands in for the device."""

import warnings
from dataclasses import replace

import pytest
import torch
from support.checking import kernel_on, linear

import garrison_dsl as gq
from garrison_dsl.backends import CUDA
from garrison_dsl.runtime import first_use
from garrison_dsl.runtime.machine import Machine, machine_for
from garrison_dsl.runtime.trial import Trial
from garrison_dsl.tensors import random_inputs
from garrison_dsl.toolchain.cache import cache_directory


@pytest.fixture
def device_and_plan():
    kernel = kernel_on("sm80", linear("gptq"))
    inputs = random_inputs(kernel._ir, {"M": 5, "N": 64, "K": 256})
    prepared = kernel.prepare(w=inputs["w"])
    for record in cache_directory().glob("*/*.checked"):
        record.unlink()
    return machine_for(torch.device("cpu"), kernel._emulated), prepared._plan(prepared._bind((inputs["x"],), {}))


def test_a_wrong_kernel_is_refused_each_time_and_a_right_one_is_checked_once(device_and_plan, monkeypatch):
    intact = CUDA.source

    def shifted_wrongly(program, target):
        source = intact(program, target)
        return replace(source, text=source.text.replace("codes[0], 4)", "codes[0], 5)"))

    with monkeypatch.context() as patch:
        patch.setattr(CUDA, "source", shifted_wrongly)
        patch.setattr(Machine, "load", lambda machine, program: CUDA.emulate(program, machine.target))
        for _ in range(2):
            with pytest.warns(UserWarning), pytest.raises(gq.Error, match="gives wrong values on this sm80 device"):
                first_use.check_once(*device_and_plan)
    with pytest.warns(UserWarning, match="sm80 kernels have been emulated only, never run on such a GPU"):
        first_use.check_once(*device_and_plan)
    with warnings.catch_warnings(action="error"):
        first_use.check_once(*device_and_plan)


def test_one_wrong_code_in_a_long_sum_is_caught_on_the_exact_inputs(monkeypatch):
    """An error of 1 is far below what rounding may do to this sum on random inputs."""
    kernel = kernel_on("sm80", linear("bnb4", y="float32"))
    inputs = random_inputs(kernel._ir, {"M": 2, "N": 8, "K": 16384})
    prepared, run = kernel.prepare(w=inputs["w"]), Trial._run
    plan = prepared._plan(prepared._bind((inputs["x"],), {}))
    trial = Trial(machine_for(torch.device("cpu"), kernel._emulated), plan.request)
    assert trial.check().ok
    monkeypatch.setattr(Trial, "_run", lambda *arguments: run(*arguments) + torch.eye(2, 8))
    comparison = trial.check()
    assert comparison.is_wrong and comparison.is_exact
