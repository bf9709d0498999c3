"""Kernels whose weights wait in host memory, and are copied to the device for each call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.nn.prepared import LayerKernel
from garrison_dsl.runtime.launch import Values


class StreamedKernel(LayerKernel):
    """It is the packed form that is streamed, so a call runs the same kernel and gives the same bits."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not self._packs:
            message = "a weight cannot be streamed when its packing depends on the number of rows"
            raise error(message, "use an activation format whose layout does not depend on that number")
        self.tensors.clear()
        on_host = {key: _on_host(value) for key, value in self._held.items() if isinstance(value, Tensor)}
        for values in (self._values, self._held, *(packs.values for packs in self._packs.values())):
            values.update({key: on_host[key] for key in values.keys() & on_host.keys()})

    def _call_for(self, *args: Any, **kwargs: Any) -> tuple[Any, Values]:
        call, values = super()._call_for(*args, **kwargs)
        waiting = [key for key, value in values.items() if isinstance(value, Tensor)]

        def upload_and_call(values: Values) -> Any:
            return call(values | {key: _uploaded(values[key], call.device) for key in waiting})

        return upload_and_call, values


def _on_host(tensor: Tensor) -> Tensor:
    """Pinned for CUDA, so that the copy neither waits for the device nor breaks a graph's capture."""
    return tensor.cpu().pin_memory() if tensor.is_cuda else tensor.cpu()


def _uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")
