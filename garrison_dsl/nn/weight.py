"""A layer's weight on one device: its stored layout, and the kernels that were prepared from it."""

from __future__ import annotations

import threading
from contextlib import suppress

import torch
from torch import Tensor

from garrison_dsl.errors import Error, error
from garrison_dsl.ir.formats import Format
from garrison_dsl.nn.kernels import Variant, kernel_for
from garrison_dsl.nn.streaming import StreamedKernel
from garrison_dsl.runtime.kernel import Kernel, PreparedKernel
from garrison_dsl.tensors import QuantizedTensor

_PREPARING = threading.RLock()


class Weight:
    """Its values and device never change. A layer that is moved or loaded makes a new one, so nothing goes stale."""

    def __init__(
        self, stored: QuantizedTensor, device: torch.device, activations: Format | None, streamed: bool
    ) -> None:
        self.device, self.activations, self.streamed = device, activations, streamed
        if streamed or stored.device != device:
            waits_on_host = device.type == "cuda" or (streamed and device.type != "meta")
            stored = stored.to("cpu" if waits_on_host else device)
        self.stored = stored
        self._kernels: dict[tuple[torch.dtype, torch.dtype | None, bool], PreparedKernel] = {}

    def product(self, x: Tensor, ids: Tensor | None, bias: Tensor | None) -> Tensor:
        routing = () if ids is None else (ids,)
        if bias is None:
            return self.kernel(x.dtype)(x, *routing)
        return self.kernel(x.dtype, bias.dtype)(x, *routing, bias)

    def input_gradient(self, dy: Tensor, ids: Tensor | None) -> Tensor:
        kernel = self.kernel(dy.dtype, transposed=True)
        if ids is None:
            return kernel(dy)
        tokens, slots, columns = dy.shape
        each_slot = kernel(dy.reshape(tokens * slots, columns), ids.reshape(tokens * slots, 1))
        return each_slot.view(tokens, slots, self.stored.shape[-1]).sum(1, dtype=dy.dtype)

    def kernel(self, dtype: torch.dtype, bias: torch.dtype | None = None, transposed: bool = False) -> PreparedKernel:
        key = dtype, bias, transposed
        if key not in self._kernels:
            with _PREPARING:
                if key not in self._kernels:
                    self._kernels[key] = self._prepare(self.variant(*key))
        return self._kernels[key]

    def variant(self, dtype: torch.dtype, bias: torch.dtype | None, transposed: bool) -> Variant:
        """The gradient passes straight through the rounding of activations."""
        return Variant(dtype, bias, None if transposed else self.activations, len(self.stored.shape) == 3, transposed)

    def _prepare(self, variant: Variant) -> PreparedKernel:
        on_cuda = self.device.type == "cuda"
        if on_cuda and torch.cuda.is_current_stream_capturing():
            fix = "call gq.nn.warmup(model, rows), or run the model once, before the capture"
            raise error("a layer cannot pack its weight while a CUDA graph is captured", fix)
        kernel = Kernel(kernel_for(self.stored.format._ir, variant))
        if self.streamed:
            return StreamedKernel(kernel._ir, kernel._emulated, {"w": self.stored.to(self.device)})
        for other in self._kernels.values():
            with suppress(Error):  # refused where the carriers differ
                return kernel.prepare(w=other.tensors["w"])
        prepared = kernel.prepare(w=self.stored.to(self.device))
        if on_cuda:
            self.stored = self.stored.to("cpu")  # a packing cannot be undone, and `state_dict` needs this layout
        return prepared
