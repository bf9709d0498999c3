"""Runs generated CUDA source on the CPU, under the least convenient schedule that the PTX manual allows."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from garrison_dsl.emulation.accesses import Region, isolated
from garrison_dsl.emulation.build import THREAD_SYMBOL, kernel_library, runtime_library
from garrison_dsl.emulation.models import ARCHITECTURES
from garrison_dsl.errors import Error, error
from garrison_dsl.plan.launch import DeviceSource, Parameter, Program, TensorMap

_SCALARS: dict[str, Callable[[Any], Any]] = {
    "int32": ctypes.c_int32,
    "int64": ctypes.c_int64,
    "float32": ctypes.c_float,
}
_MOST_THREADS = 1024
_MOST_BOX_ROWS = 256
_ONE_LAUNCH_AT_A_TIME = threading.Lock()  # the runtime's state is global


class _Launch(ctypes.Structure):
    _fields_ = (
        ("thread", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("tensors", ctypes.POINTER(Region)),
        ("tensor_count", ctypes.c_int64),
        ("blocks", ctypes.c_int64),
        ("cluster", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("shared_bytes", ctypes.c_int64),
        ("is_dependent", ctypes.c_int64),
        ("reverse", ctypes.c_int64),
        ("seconds_per_block", ctypes.c_double),
    )


def load(program: Program, source: DeviceSource, arch: int, is_dependent: bool = False) -> Callable[..., None]:
    """A function of one value for each of the program's parameters, and then the number of CTAs."""
    if arch not in ARCHITECTURES:
        raise error(f"architecture {arch} cannot be emulated", f"choose one of {', '.join(map(str, ARCHITECTURES))}")
    if not 1 <= program.threads <= _MOST_THREADS:
        raise _fault(program, f"a CTA cannot have {program.threads} threads")
    runtime = _runtime()
    library = ctypes.CDLL(str(kernel_library(source, arch, program.fuses_multiply_add)))
    return _Kernel(program, source, runtime, ctypes.cast(library[THREAD_SYMBOL], ctypes.c_void_p), is_dependent)


@cache
def _runtime() -> Callable[..., bytes | None]:
    emulate = ctypes.CDLL(str(runtime_library()), ctypes.RTLD_GLOBAL).garrison_emulate_cuda
    emulate.restype = ctypes.c_char_p
    return emulate


@dataclass(frozen=True)
class _Kernel:
    program: Program
    source: DeviceSource
    runtime: Callable[..., bytes | None]
    thread: ctypes.c_void_p
    is_dependent: bool

    def __call__(self, *values: Any, reverse: bool = False, seconds_per_block: float = 30.0) -> None:
        """`reverse` turns round the order of CTAs, warps and lanes."""
        program = self.program
        if len(values) != len(program.parameters) + 1:
            wanted = ", ".join([*(parameter.name for parameter in program.parameters), "the number of CTAs"])
            raise error(f"{program.name} was given {len(values)} values", f"pass {wanted}")
        given = list(zip(program.parameters, values))
        scalars = {each.name: _scalar(each, value) for each, value in given if each.dtype != "tensor"}
        with isolated({each.name: _tensor(each, value) for each, value in given if each.dtype == "tensor"}) as tensors:
            self._launch(scalars, tensors, values[-1], reverse, seconds_per_block)

    def _launch(
        self, scalars: dict[str, Any], tensors: dict[str, Region], blocks: int, reverse: bool, seconds_per_block: float
    ) -> None:
        program = self.program
        if blocks % program.cluster:
            raise _fault(program, f"{blocks} CTAs do not make whole clusters of {program.cluster}")
        raw = scalars | {name: ctypes.c_uint64(region.start) for name, region in tensors.items()}
        raw |= {each.name: _encode(program, each, raw) for each in program.tensor_maps}
        arguments = [ctypes.addressof(raw[name]) for name in self.source.arguments]
        launch = _Launch(
            thread=self.thread,
            arguments=(ctypes.c_void_p * len(arguments))(*arguments),
            tensors=(Region * len(tensors))(*tensors.values()),
            tensor_count=len(tensors),
            blocks=blocks,
            cluster=program.cluster,
            threads=program.threads,
            shared_bytes=self.source.shared_bytes,
            is_dependent=self.is_dependent,
            reverse=reverse,
            seconds_per_block=seconds_per_block,
        )
        block = ctypes.c_int64()
        with _ONE_LAUNCH_AT_A_TIME:
            failure = self.runtime(ctypes.byref(launch), ctypes.byref(block))
        if failure:
            raise _fault(program, f"CTA {block.value}: {failure.decode()}")


def _scalar(parameter: Parameter, value: Any) -> Any:
    scalar = _SCALARS[parameter.dtype](value)
    if parameter.dtype != "float32" and scalar.value != value:
        raise error(f"'{parameter.name}' is {value}, which does not fit {parameter.dtype}", "pass a smaller number")
    return scalar


def _tensor(parameter: Parameter, value: Any) -> torch.Tensor:
    if not (isinstance(value, torch.Tensor) and value.device.type == "cpu" and value.is_contiguous()):
        raise error(f"'{parameter.name}' is not a contiguous tensor on the CPU", "pass tensor.cpu().contiguous()")
    if value.data_ptr() % 16:
        raise error(f"'{parameter.name}' does not start on a 16-byte boundary", "pass tensor.clone()")
    return value


def _encode(program: Program, matrix: TensorMap, raw: dict[str, Any]) -> ctypes.Array[ctypes.c_int64]:
    """The 128 bytes of a CUtensorMap, as runtime/launch.h reads them. It refuses what the driver would."""
    given = matrix.rows, matrix.columns, matrix.row_bytes, matrix.box_rows
    rows, columns, row_bytes, box_rows = (raw[each].value if isinstance(each, str) else each for each in given)
    if min(rows, columns) < 1 or row_bytes % 16 or not 1 <= box_rows <= _MOST_BOX_ROWS:
        raise _fault(program, f"the driver would refuse {matrix} with {rows} rows, in boxes of {box_rows}")
    start = raw[matrix.tensor].value
    if matrix.pads_fp4 and (start % 32 or row_bytes % 32 or columns % 128 or matrix.box_bytes != 128):
        raise _fault(program, f"the driver would refuse to pad {matrix}, which starts at {start:#x}")
    box = box_rows, matrix.box_bytes, matrix.pads_fp4
    return (ctypes.c_int64 * 16)(start, rows, columns, matrix.element_bytes, row_bytes, *box)


def _fault(program: Program, message: str) -> Error:
    fix = "if the tensors have the sizes that the kernel was built for, report this with the spec"
    return error(f"the emulated kernel {program.name} failed: {message}", fix)
