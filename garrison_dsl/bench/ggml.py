"""ggml, the library behind llama.cpp, as a peer on the CPU.

It is taken from the package llama-cpp-python, or else from the loader's search path, where a build of your own may lie.
"""

from __future__ import annotations

import importlib.util
import sys
import weakref
from collections.abc import Callable
from ctypes import CDLL, CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.tensors import QuantizedTensor

# These numbers are those that GGUF files use too.
_FLOAT32, _TYPES = 0, {"q4_0": 2, "q8_0": 8, "q2_k": 10, "q4_k": 12, "iq2_xxs": 16, "iq1_s": 19, "iq3_s": 21}
_CONTEXT_BYTES = 1 << 20  # for a graph and the descriptions of its tensors
_SILENT = CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class _Settings(Structure):
    _fields_ = [("bytes", c_size_t), ("memory", c_void_p), ("allocates_nothing", c_bool)]


# Each function's result and arguments, without the prefix "ggml_".
_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "log_set": (None, _P, _P),
    "blck_size": (c_int64, c_int),
    "init": (_P, _Settings),
    "free": (None, _P),
    "new_tensor_2d": (_P, _P, c_int, c_int64, c_int64),
    "mul_mat": (_P, _P, _P, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_get_device": (_P, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_supports_op": (c_bool, _P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
}


def version() -> str:
    return f"ggml {_call('version').decode()}"


def ggml_layer(format: str, w: QuantizedTensor, repacked: bool) -> Callable[[Tensor], Callable[[], Tensor]]:
    """`repacked` asks for the interleaved layout that llama.cpp gives a type where this CPU has a kernel for it."""
    kind, (columns, depth) = _TYPES[format], w.shape
    if depth % _call("blck_size", kind):
        raise ValueError(f"K is not a multiple of {format}'s block")
    for memory in _other_memories() if repacked else [_call("backend_cpu_buffer_type")]:
        weights = _Context()
        matrix = weights.matrix(kind, columns, depth)
        weights.allocate(memory)
        if _call("backend_supports_op", _backend(), _Product(weights, matrix, 1, depth, columns).node):
            break
    else:
        raise ValueError(f"it has no such layout for {format} on this CPU")
    blocks = w.fields["blocks"].contiguous()
    _call("backend_tensor_set", matrix, blocks.data_ptr(), 0, blocks.nbytes)
    return lambda x: _Product(weights, matrix, len(x), depth, columns).of(x)


class _Context:
    """Some tensors, whose memory is freed along with this object."""

    def __init__(self) -> None:
        self.pointer = _call("init", _Settings(_CONTEXT_BYTES, None, True))
        weakref.finalize(self, _call, "free", self.pointer)

    def matrix(self, kind: int, rows: int, length: int) -> int:
        return _call("new_tensor_2d", self.pointer, kind, length, rows)

    def allocate(self, memory: int) -> None:
        buffer = _call("backend_alloc_ctx_tensors_from_buft", self.pointer, memory)
        if not buffer:
            raise MemoryError("ggml could not allocate its tensors")
        weakref.finalize(self, _call, "backend_buffer_free", buffer)


class _Product:
    def __init__(self, weights: _Context, matrix: int, rows: int, depth: int, columns: int) -> None:
        self._weights, self._own, self._y = weights, _Context(), torch.empty(rows, columns)
        self._x = self._own.matrix(_FLOAT32, rows, depth)
        self.node = _call("mul_mat", self._own.pointer, matrix, self._x)
        self._graph = _call("new_graph", self._own.pointer)
        _call("build_forward_expand", self._graph, self.node)
        self._own.allocate(_call("backend_cpu_buffer_type"))

    def of(self, x: Tensor) -> Callable[[], Tensor]:
        """ggml takes float32. Converting to it and copying the output are done here, so that neither is timed."""
        floats = x.float().contiguous()
        _call("backend_tensor_set", self._x, floats.data_ptr(), 0, floats.nbytes)
        _call("backend_tensor_get", self.node, self._compute().data_ptr(), 0, self._y.nbytes)
        return self._compute

    def _compute(self) -> Tensor:
        _call("backend_cpu_set_n_threads", _backend(), torch.get_num_threads())
        if _call("backend_graph_compute", _backend(), self._graph):
            raise RuntimeError("ggml failed to compute the product")
        return self._y


def _other_memories() -> list[Any]:
    """The buffer types that rearrange weights as they are stored, in llama.cpp's order of preference."""
    address = _call("backend_reg_get_proc_address", _call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
    return list(takewhile(bool, CFUNCTYPE(POINTER(_P), _P)(address)(_call("backend_get_device", _backend()))))


@cache
def _backend() -> int:
    _call("log_set", _SILENT, None)
    return _call("backend_cpu_init")


def _call(name: str, *arguments: Any) -> Any:
    return _function(name)(*arguments)


@cache
def _function(name: str) -> Any:
    package, file = (
        importlib.util.find_spec("llama_cpp"),
        f"libggml-cpu.{'dylib' if sys.platform == 'darwin' else 'so'}",
    )
    try:
        library = CDLL(str(Path(package.origin).with_name("lib") / file) if package and package.origin else file)
    except OSError as cause:
        raise ImportError(cause) from None
    function = getattr(library, f"ggml_{name}")
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function
