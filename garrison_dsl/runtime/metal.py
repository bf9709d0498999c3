"""Launching a program on MPS tensors, through `torch.mps.compile_shader` or the emulator that stands in for it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from garrison_dsl.errors import error
from garrison_dsl.ir.program import DeviceSource, Program
from garrison_dsl.templates.metal.runs import LANES

MOST_BUFFERS = 31
_MOST_THREADS = 2**32 - 1  # positions in a grid are 32-bit


def load(program: Program, source: DeviceSource, emulates: bool) -> Callable[..., None]:
    """A function of one value for each of the program's parameters, and then the number of blocks."""
    places = {each.name: (index, each.dtype) for index, each in enumerate(program.parameters)}
    # TileLang gives each tensor a buffer, in its own order, and puts all scalars in one more.
    ordered = [places[name] for name in source.arguments]
    tensors = [index for index, dtype in ordered if dtype == "tensor"]
    scalars = [(index, _float_word if dtype == "float32" else int) for index, dtype in ordered if dtype != "tensor"]
    if len(tensors) >= MOST_BUFFERS:
        message = f"a Metal kernel can take {MOST_BUFFERS - 1} tensors, and {program.name} needs {len(tensors)}"
        raise error(message, "split the kernel, or keep a format's fields together in a struct")
    function = _compile(program, source, emulates)

    def launch(*values: Any) -> None:
        threads = values[-1] * program.threads
        if threads > _MOST_THREADS:
            raise error(f"a Metal launch is limited to {_MOST_THREADS} threads", "split the batch")
        # An empty tensor has no buffer to bind.
        buffers = [values[index] if values[index].numel() else _placeholder(values[index].device) for index in tensors]
        # torch sends a list of integers as 64-bit words, and each member of TileLang's struct takes one.
        words = [[word(values[index]) for index, word in scalars]] if scalars else []
        function(*buffers, *words, threads=threads, group_size=program.threads)

    return launch


def _compile(program: Program, source: DeviceSource, emulates: bool) -> Any:
    if emulates:
        from garrison_dsl.emulation.metal import compile_shader

        return getattr(compile_shader(source.text), source.entry)
    try:
        function = getattr(torch.mps.compile_shader(source.text), source.entry)
    except (RuntimeError, SyntaxError) as cause:  # torch reports what the compiler says as a SyntaxError
        report = "\n".join(str(cause).strip().splitlines()[:20])
        fix = "use macOS 14 or later on Apple silicon; if you do, report this with the spec"
        raise error(f"Metal could not compile {program.name}:\n{report}", fix) from None
    if function.thread_execution_width != LANES:
        message = f"this GPU's simdgroups have {function.thread_execution_width} lanes, and Garrison needs {LANES}"
        raise error(message, "move the tensors to the CPU")
    if function.max_threads_per_threadgroup < program.threads:
        message = f"this GPU runs {program.name} on {function.max_threads_per_threadgroup} threads at most"
        raise error(f"{message}, and it needs {program.threads}", "pin fewer, as in: on metal { threads = 64 }")
    return function


def _float_word(value: float) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


@cache
def _placeholder(device: torch.device) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device=device)
