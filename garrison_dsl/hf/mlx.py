"""What MLX's converter does to float tensors, beside quantizing the others."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.hf.rows import Values

# Where a norm multiplies by 1 + weight, mlx-lm adds the 1 to the stored weight, except in these families.
_NORMS_AS_THEY_WERE = ("gemma", "recurrent_gemma", "nemotron")


def undone(model: Any, values: Values) -> Values:
    """Restores the order of each convolution's axes in place, and refuses a change that cannot be seen or undone."""
    for name, module in model.named_modules():
        weight = values.get(f"{name}.weight")
        if isinstance(module, torch.nn.modules.conv._ConvNd) and isinstance(weight, Tensor):
            channels_last = module.weight.movedim(1, -1).shape
            if module.transposed or weight.shape != channels_last:
                raise error(f"'{name}.weight' is in no layout that Garrison knows for a {type(module).__name__}", "")
            values[f"{name}.weight"] = weight.movedim(-1, 1).contiguous()
    norms = {type(module): (name, module) for name, module in model.named_modules() if "Norm" in type(module).__name__}
    for name, module in () if model.config.model_type.startswith(_NORMS_AS_THEY_WERE) else norms.values():
        if _adds_one(module):
            raise error(f"1 may have been added to the weights of norms such as '{name}'", "")
    return values


def _adds_one(norm: torch.nn.Module) -> bool:
    """Whether a norm with weights of 0 lets its input through."""
    weight = getattr(norm, "weight", None)
    if not isinstance(weight, Tensor) or weight.dim() != 1:
        return False
    norm = copy.deepcopy(norm).to_empty(device="cpu").float()
    with torch.no_grad():
        for parameter in norm.parameters():
            parameter.zero_()
        try:
            return bool(norm(torch.arange(len(weight), dtype=torch.float32).view(1, 1, -1)).any())
        except (TypeError, RuntimeError, ValueError, AttributeError):
            return False  # it takes a gate or an image, and no such norm adds 1
