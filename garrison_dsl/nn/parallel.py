"""Styles for `torch.distributed.tensor.parallel.parallelize_module`. Each rank keeps its piece as a plain layer."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from garrison_dsl.errors import error
from garrison_dsl.nn.layers import QuantLinear
from garrison_dsl.nn.splitting import split
from garrison_dsl.tensors.binding import describe


class ColwiseParallel(ParallelStyle):
    """Splits N. Every rank takes the whole input, and gives its own columns or, with `gather_output`, all of them."""

    def __init__(self, *, gather_output: bool = False) -> None:
        super().__init__()
        self.gather_output = gather_output

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        layer = _keep_own_piece(module, device_mesh, 0)
        if layer.bias is not None:
            own = layer.bias.detach().chunk(device_mesh.size())[device_mesh.get_local_rank()]
            layer.bias = torch.nn.Parameter(own.clone(), layer.bias.requires_grad)
        layer.register_forward_pre_hook(partial(_sum_input_gradients, device_mesh))
        if self.gather_output:
            layer.register_forward_hook(partial(_gather_columns, device_mesh))
        return layer


class RowwiseParallel(ParallelStyle):
    """Splits K. Every rank takes its own columns of the input, and gives the whole output."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        layer = _keep_own_piece(module, device_mesh, 1)
        layer._fuses_bias = False  # it is added once, after the ranks' sums
        layer.register_forward_hook(partial(_sum_outputs, device_mesh))
        return layer


def _keep_own_piece(module: torch.nn.Module, mesh: DeviceMesh, dim: int) -> QuantLinear:
    if not isinstance(module, QuantLinear):
        fix = "quantize the model first, or use the style of the same name in torch.distributed.tensor.parallel"
        raise error(f"this style splits a QuantLinear, not {describe(module)}", fix)
    weight = module._weight
    module._hold(weight.with_stored(split(weight.stored, mesh.size(), dim)[mesh.get_local_rank()]))
    return module


def _sum_input_gradients(mesh: DeviceMesh, layer: QuantLinear, inputs: tuple[Tensor]) -> Tensor:
    if len(inputs) != 1:
        raise error("a column-parallel layer takes its input by position", "call layer(x)")
    [x] = inputs
    if isinstance(x, DTensor):
        return x.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    if not (torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad):
        return x
    return DTensor.from_local(x, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def _gather_columns(mesh: DeviceMesh, layer: QuantLinear, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    return DTensor.from_local(y, mesh, [Shard(y.dim() - 1)], run_check=False).full_tensor()


def _sum_outputs(mesh: DeviceMesh, layer: QuantLinear, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    y = DTensor.from_local(y, mesh, [Partial()], run_check=False).full_tensor()
    return y if layer.bias is None else y + layer.bias.to(y.dtype)
