"""Binds arguments as torch binds them to a Metal kernel, by position, and runs the grid on the CPU."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace

import torch

from garrison_dsl.emulation.accesses import Region, isolated
from garrison_dsl.emulation.metal.translation import THREAD_SYMBOL, Signature, kernel_library, runtime_library
from garrison_dsl.errors import Error, error

_ONE_LAUNCH_AT_A_TIME = threading.Lock()  # the runtime's state is global


class _Launch(ctypes.Structure):
    _fields_ = (
        ("thread", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(Region)),
        ("buffer_count", ctypes.c_int64),
        ("blocks", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("reverse", ctypes.c_int64),
    )


def compile_shader(source: str, reverse: bool = False) -> SimpleNamespace:
    """A library whose one attribute is the kernel. `reverse` turns round the order of blocks, simdgroups and lanes."""
    signature = Signature.of(source)
    return SimpleNamespace(**{signature.entry: _Kernel(source, signature, reverse)})


class _Kernel:
    thread_execution_width = 32

    def __init__(self, source: str, signature: Signature, reverse: bool) -> None:
        self._signature, self._reverse, self._runtime = signature, reverse, _runtime()
        self._thread = ctypes.cast(ctypes.CDLL(str(kernel_library(source)))[THREAD_SYMBOL], ctypes.c_void_p)
        self.max_threads_per_threadgroup = signature.most_threads

    def __call__(self, *arguments: torch.Tensor | list[int], threads: int, group_size: int) -> None:
        """`threads` counts the whole grid. A list becomes a buffer of 64-bit words."""
        signature = self._signature
        if len(arguments) != len(signature.buffers):
            raise self._fault(f"{len(arguments)} arguments were bound to {len(signature.buffers)} buffers")
        if not 0 < group_size <= self.max_threads_per_threadgroup or threads <= 0 or threads % group_size:
            raise self._fault(f"{threads} threads do not make whole threadgroups of {group_size} that it can run")
        tensors = [torch.tensor(each, dtype=torch.int64) if isinstance(each, list) else each for each in arguments]
        if tensors[-1].nbytes < signature.struct_bytes:
            raise self._fault(f"its scalars take {signature.struct_bytes} bytes, and {tensors[-1].nbytes} were bound")
        named, block = dict(zip(signature.buffers, tensors)), ctypes.c_int64()
        for name, tensor in named.items():
            if not (tensor.is_cpu and tensor.is_contiguous() and tensor.numel() and tensor.data_ptr() % 16 == 0):
                raise self._fault(f"'{name}' is not a dense, aligned tensor on the CPU with at least one element")
        with isolated(named) as regions, _ONE_LAUNCH_AT_A_TIME:
            buffers = (Region * len(regions))(*regions.values())
            launch = _Launch(self._thread, buffers, len(buffers), threads // group_size, group_size, self._reverse)
            if failure := self._runtime(ctypes.byref(launch), ctypes.byref(block)):
                raise self._fault(f"threadgroup {block.value}: {failure.decode()}")

    def _fault(self, message: str) -> Error:
        fix = "if the tensors have the sizes that the kernel was built for, report this with the spec"
        return error(f"the emulated Metal kernel {self._signature.entry} failed: {message}", fix)


@cache
def _runtime() -> Callable[..., bytes | None]:
    emulate = ctypes.CDLL(str(runtime_library()), ctypes.RTLD_GLOBAL).garrison_emulate_metal
    emulate.restype = ctypes.c_char_p
    return emulate
