"""The counters at which the blocks that share a tile meet.

A kernel leaves them at zero, so they are cleared only once. Launches that might overlap must not share them, so
each stream has its own, and so has each capture of a CUDA graph.
"""

from __future__ import annotations

import ctypes
import threading
from functools import cache

import torch

LENGTH = 2048  # two for each block that can be resident
CAPTURES = 256  # after this many, a new graph shares with the oldest


class Counters:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_stream: dict[int, torch.Tensor] = {}
        self._by_capture: dict[tuple[int, int], torch.Tensor] = {}
        # Made ahead of time: memory that is cleared during a capture is not cleared until the graph runs.
        self._reserve = self._zeros(CAPTURES * LENGTH).split(LENGTH)
        self._lock = threading.Lock()
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def current(self) -> torch.Tensor:
        if self._device.type != "cuda":
            return self._zeros(LENGTH)
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        if not torch.cuda.is_current_stream_capturing():
            found = self._by_stream.get(stream)
            return self._by_stream.setdefault(stream, self._zeros(LENGTH)) if found is None else found
        with self._lock:
            return self._by_capture.setdefault(
                (stream, _capture_id(stream)), self._reserve[len(self._by_capture) % CAPTURES]
            )

    def _zeros(self, length: int) -> torch.Tensor:
        return torch.zeros(length, dtype=torch.int32, device=self._device)


@cache
def counters_for(device: torch.device) -> Counters:
    return Counters(device)


def _capture_id(stream: int) -> int:
    status, identifier = ctypes.c_int(), ctypes.c_uint64()
    query = ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2
    query(ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(identifier), None, None, None)
    return identifier.value
