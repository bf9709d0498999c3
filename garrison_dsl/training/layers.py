"""What a converted layer computes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.nn.operators import is_traced
from garrison_dsl.runtime.formats import FLOAT_TYPES
from garrison_dsl.training import operators
from garrison_dsl.training.scheme import Scheme


@dataclass(frozen=True)
class Settings:
    scheme: Scheme
    accumulates: bool  # a weight gradient is added to `.grad` in the GEMM's epilogue


class TrainingLinear(torch.nn.Linear):
    _training_settings: Settings

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            message = f"the layer takes {self.in_features} features, but its input has the shape {list(input.shape)}"
            raise error(message, f"give it a tensor whose last axis has the length {self.in_features}")
        if input.dim() == 2:  # each view would be one more node for autograd
            return product(self, input, self.weight, self.bias)
        y = product(self, input.reshape(-1, self.in_features), self.weight, self.bias)
        return y.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self._training_settings.scheme.name}"


def product(
    module: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """With `offsets`, which are multiples of 128, each segment of the rows meets its own matrix."""
    settings: Settings = module._training_settings
    x = in_compute_dtype(x)
    for name, tensor in (("input", x), ("weight", weight), ("bias", bias)):
        if tensor is not None and (tensor.dtype not in FLOAT_TYPES or tensor.device != weight.device):
            message = f"the layer's {name} is {tensor.dtype} on {tensor.device}"
            raise error(message, f"make it bfloat16, float16 or float32, on {weight.device}")
    # From torch's generator, so that `manual_seed` repeats a run and checkpointing repeats a pass.
    seed = torch.randint(2**62, (), device=x.device) if settings.scheme.takes_seed else None
    needs_dx, needs_dw = (torch.is_grad_enabled() and each.requires_grad for each in (x, weight))
    flags = keeps(module, weight), needs_dx, needs_dw, needs_dw and accumulates(settings, weight)
    inputs = x, weight, bias, offsets, seed, settings.scheme.key, transposed, *flags
    return operators.forward(*inputs)[0] if is_traced(x) else operators.EagerForward.apply(*inputs)


def in_compute_dtype(x: Tensor) -> Tensor:
    """Autocast casts only the input: a weight is quantized straight from its master copy."""
    kind = x.device.type
    is_cast = x.dtype in FLOAT_TYPES and kind != "meta" and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_cast else x


def keeps(module: torch.nn.Module, weight: Tensor) -> bool:
    """Whether the quantized weight outlasts a call. Under FSDP2 it would be a whole copy on every rank."""
    is_sharded = getattr(module, "_is_fsdp_managed_module", False)
    return module.training and isinstance(weight, torch.nn.Parameter) and not is_sharded


def accumulates(settings: Settings, weight: Tensor) -> bool:
    """A compiled backward pass cannot reach `.grad`, so there autograd adds the gradient."""
    if not settings.accumulates or torch.compiler.is_compiling() or not weight.is_leaf:
        return False
    if weight.grad_dtype != torch.float32:
        fix = "keep the weights in float32, or set weight.grad_dtype = torch.float32"
        raise error(f"a gradient accumulates in place only in float32, and this one is {weight.grad_dtype}", fix)
    return True
