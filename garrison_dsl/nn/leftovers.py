"""Names the large weights that stay in floats, so that a model never looks more quantized than it is."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable

import torch

from garrison_dsl.nn.parameter import QuantizedParameter

_LARGE = 0.01  # of the model's parameters, summed over the layers that differ only in their numbers


def warn_of_floats(model: torch.nn.Module, reason: Callable[[str, torch.nn.Module], str | None]) -> None:
    """`reason` takes a weight's name and its module, and gives None for one that the user chose to leave."""
    sizes: Counter[tuple[str, str]] = Counter()
    for name, weight in model.named_parameters():
        is_float_matrix = weight.dim() > 1 and not isinstance(weight, QuantizedParameter)
        if is_float_matrix and (why := reason(name, model.get_submodule(name.rpartition(".")[0]))):
            sizes[re.sub(r"(?<=\.)\d+(?=\.)", "*", name), why] += weight.numel()
    total = sum(each.numel() for each in model.parameters())
    large = [(name, why, size / total) for (name, why), size in sizes.most_common() if size > _LARGE * total]
    if large:
        listing = "; ".join(f"'{name}' ({share:.0%} of the parameters), {why}" for name, why, share in large)
        warnings.warn(f"these weights stay in floats: {listing}", stacklevel=3)


def kind_of(module: torch.nn.Module) -> str:
    """The reason for a module of a kind that is not quantized."""
    if isinstance(module, torch.nn.Embedding):
        return "since it is an embedding"
    return f"since its module is a {type(module).__name__}, not a plain torch.nn.Linear"
