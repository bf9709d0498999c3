"""Training transformers' modules of experts.

The tokens are sorted by expert, and each expert's rows are padded with zeros to whole K tiles. A group of tokens that
shares a scale or a rotation then has one expert, and the quantizers are those of a linear layer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.nn.experts import is_transposed, projections_of
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.training.layers import in_compute_dtype, product


class ExpertsForward:
    """Takes the place of a module's `forward`."""

    def __init__(self, module: Any) -> None:
        self.module, self.names, self.transposed = module, projections_of(module), is_transposed(module)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, (inputs, down), shape = self.module, self.names, top_k_index.shape
        if hidden_states.dim() != 2 or shape != top_k_weights.shape or shape[:-1] != hidden_states.shape[:-1]:
            shapes = ", ".join(str(list(each.shape)) for each in (hidden_states, top_k_index, top_k_weights))
            raise error(f"experts cannot take the shapes {shapes}", "give [tokens, width], and twice [tokens, top k]")
        offsets, rows, slots = placed(top_k_index, getattr(module, down).shape[0])
        x = Gather.apply(in_compute_dtype(hidden_states), slots // shape[1], rows)
        activation = module._apply_gate if inputs == "gate_up_proj" else module.act_fn
        y = self._projection(down, activation(self._projection(inputs, x, offsets)), offsets)
        y = Gather.apply(y, rows.flatten(), slots[:, None])
        if getattr(module, "has_post_expert_norm", False):
            y = module._apply_post_expert_norm(y, top_k_index.flatten())
        return (y.view(*shape, y.shape[1]) * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)

    def _projection(self, name: str, x: Tensor, offsets: Tensor) -> Tensor:
        y = product(self.module, x, getattr(self.module, name), None, offsets, self.transposed)
        if (bias := getattr(self.module, f"{name}_bias", None)) is None:
            return y
        # Rows past the last expert's get a bias of zeros. In float32, its gradient is added up without rounding.
        starts = torch.arange(0, y.shape[0], K_TILE, device=y.device, dtype=offsets.dtype)
        experts = torch.searchsorted(offsets, starts, right=True) - 1
        of_tiles = torch.nn.functional.pad(bias.float(), (0, 0, 0, 1))[experts]
        return (y.unflatten(0, (-1, K_TILE)) + of_tiles[:, None]).flatten(0, 1).to(y.dtype)


def placed(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each expert's rows start, each slot's row, and each row's slot or -1. Nothing waits for the device.

    Slots that name no expert get the rows after the last expert's, where a GEMM gives zeros.
    """
    ordered, order = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten().int().sort(stable=True)
    firsts = torch.searchsorted(ordered, torch.arange(experts + 1, device=ids.device, dtype=torch.int32))
    tiles = (firsts.diff() + K_TILE - 1) // K_TILE
    offsets = torch.nn.functional.pad(tiles.cumsum(0), (1, 0)) * K_TILE
    places = (offsets - firsts)[ordered] + torch.arange(ids.numel(), device=ids.device)
    slots = torch.full((most_rows(ids.numel(), experts),), -1, device=ids.device).scatter(0, places, order)
    return offsets.int(), torch.empty_like(order).scatter(0, order, places).view(ids.shape), slots


def most_rows(slots: Any, experts: int) -> Any:
    return (slots + (experts + 1) * (K_TILE - 1)) // K_TILE * K_TILE


class Gather(torch.autograd.Function):
    """`values[index]`, with zeros for -1. `readers` lists who reads each row, so the gradient needs no atomics."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor, readers: Tensor) -> Tensor:  # pyrefly: ignore[bad-override]
        ctx.save_for_backward(readers)
        return _rows(values, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # pyrefly: ignore[bad-override]
        rows = _rows(gradient, ctx.saved_tensors[0])
        return rows.squeeze(1) if rows.shape[1] == 1 else rows.sum(1, dtype=gradient.dtype), None, None


def _rows(values: Tensor, index: Tensor) -> Tensor:
    if values.shape[0] == 0:
        return values.new_zeros(*index.shape, values.shape[1])
    rows = torch.nn.functional.embedding(index.clamp(min=0), values)
    # Traced by torch 2.11, a function whose result was changed in place gets a gradient of zeros.
    return (rows.masked_fill if torch.compiler.is_compiling() else rows.masked_fill_)(index[..., None] < 0, 0)
