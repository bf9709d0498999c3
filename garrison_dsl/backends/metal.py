"""The Metal backend. torch compiles a kernel's source on first use, through `torch.mps.compile_shader`."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from garrison_dsl.backends.base import Backend, Launcher
from garrison_dsl.errors import error
from garrison_dsl.hardware.targets import Target
from garrison_dsl.plan.launch import UNROLLED, DeviceSource, Dialect, Program
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.toolchain.tools import with_headers_inlined

MOST_BUFFERS = 31
_MOST_THREADS = 2**32 - 1  # positions in a grid are 32-bit


class Metal(Backend):
    # TileLang's dynamic shared memory would be an array of bytes here, with no alignment.
    dialect = Dialect("garrison/metal.h", shared_scope="shared", marks_unrolled_loops=True)

    def tilelang_target(self, target: Target) -> str:
        return "metal"

    def kernel_text(self, program: Program, generated: DeviceSource, prelude: list[str]) -> str:
        start = re.search(rf"^struct {generated.entry}_args_t|^(\[\[)?kernel", generated.text, re.MULTILINE)
        assert start
        # TileLang forbids Metal to unroll any loop of over four trips, which would push arrays out of registers.
        text = re.sub(r" *#pragma clang loop unroll\(disable\)\n", "", generated.text[start.start() :])
        text = re.sub(rf"( *)for \(int \w+{UNROLLED}(_\d+)? = ", r"\1#pragma clang loop unroll(full)\n\g<0>", text)
        # Pragmas stand in for compiler flags. Fast math, which a user can turn on in torch, would lose NaNs.
        lines = ["#include <metal_stdlib>", "#pragma METAL fp math_mode(safe)"]
        if not program.fuses_multiply_add:
            lines.append("#pragma METAL fp contract(off)")
        means = ['#include "garrison/metal_mean.h"'] if re.search(r"\bgq_(tally|mean)\(", text) else []
        return with_headers_inlined("\n".join([*lines, *prelude, *means, "", text]))

    def load(self, program: Program, target: Target) -> Launcher:
        return _launcher(program, self.source(program, target), _compile_on_gpu)

    def emulate(self, program: Program, target: Target) -> Launcher:
        from garrison_dsl.emulation.metal import compile_shader

        return _launcher(
            program, self.source(program, target), lambda _, source: getattr(compile_shader(source.text), source.entry)
        )


def _launcher(program: Program, source: DeviceSource, compile: Callable[[Program, DeviceSource], Any]) -> Launcher:
    places = {each.name: (index, each.dtype) for index, each in enumerate(program.parameters)}
    # TileLang gives each tensor a buffer, in its own order, and puts all scalars in one more.
    ordered = [places[name] for name in source.arguments]
    tensors = [index for index, dtype in ordered if dtype == "tensor"]
    scalars = [(index, _float_word if dtype == "float32" else int) for index, dtype in ordered if dtype != "tensor"]
    if len(tensors) >= MOST_BUFFERS:
        message = f"a Metal kernel can take {MOST_BUFFERS - 1} tensors, and {program.name} needs {len(tensors)}"
        raise error(message, "split the kernel, or keep a format's fields together in a struct")
    function = compile(program, source)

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


def _compile_on_gpu(program: Program, source: DeviceSource) -> Any:
    import torch

    try:
        function = getattr(torch.mps.compile_shader(source.text), source.entry)
    except (RuntimeError, SyntaxError) as cause:  # torch reports what the compiler says as a SyntaxError
        report = "\n".join(str(cause).strip().splitlines()[:20])
        fix = "use macOS 14 or later on Apple silicon; if you do, report this with the spec"
        raise error(f"Metal could not compile {program.name}:\n{report}", fix) from None
    if function.thread_execution_width != WARP:
        message = f"this GPU's simdgroups have {function.thread_execution_width} lanes, and Garrison needs {WARP}"
        raise error(message, "move the tensors to the CPU")
    if function.max_threads_per_threadgroup < program.threads:
        message = f"this GPU runs {program.name} on {function.max_threads_per_threadgroup} threads at most"
        raise error(f"{message}, and it needs {program.threads}", "pin fewer, as in: on metal { threads = 64 }")
    return function


def _float_word(value: float) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


@cache
def _placeholder(device: Any) -> Any:
    import torch

    return torch.zeros(1, dtype=torch.uint8, device=device)
