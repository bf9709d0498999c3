"""Which of a float model's weights a `GarrisonConfig` quantizes."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers.quantizers.base import get_keys_to_not_convert

from garrison_dsl.errors import error
from garrison_dsl.hf.config import GarrisonConfig
from garrison_dsl.hf.placing import is_linear
from garrison_dsl.nn.conversion import check_fits
from garrison_dsl.nn.experts import oriented, projections_of
from garrison_dsl.nn.leftovers import kind_of


class Choice:
    def __init__(self, model: Any, config: GarrisonConfig, dtype: torch.dtype) -> None:
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        for pattern in config.skip or ():
            if not any(_covers(pattern, name) for name in names):
                message = f"skip has '{pattern}', which names nothing in {type(model).__name__}"
                raise error(message, f"give a part of a name such as '{names[len(names) // 2]}'")
        self._is_default = config.skip is None
        self._skip = get_keys_to_not_convert(model) if config.skip is None else config.skip
        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._wide = list(model._get_dtype_plan(dtype))
        self.names: set[str] = set()
        for prefix, module in model.named_modules(remove_duplicate=False):
            weights = {f"{prefix}.{own}": own for own in (("weight",) if is_linear(module) else projections_of(module))}
            if not any(self._is_skipped(name) or self._obstacle(name) for name in weights):
                for name, own in weights.items():
                    check_fits(config.format, oriented(module, getattr(module, own)), name, "add it to skip")
                self.names |= weights.keys()
        if not self.names:
            raise error(f"{type(model).__name__} has no layer left to quantize", "check skip")

    def reason(self, name: str, module: torch.nn.Module) -> str | None:
        """Why a weight stays in floats, or None if that was asked for or is the default."""
        if self._is_skipped(name) or (self._is_default and isinstance(module, torch.nn.Embedding)):
            return None
        if name in self.names:
            return "since the checkpoint lacks it"
        if projections_of(module):
            return self._obstacle(name) or "since the other projection of these experts does"
        return self._obstacle(name) if is_linear(module) else kind_of(module)

    def _is_skipped(self, name: str) -> bool:
        return any(_covers(pattern, name) for pattern in self._skip)

    def _obstacle(self, name: str) -> str | None:
        if name in self._tied:
            return "since it is tied to another weight"
        return "since the model keeps it in float32" if any(re.search(each, name) for each in self._wide) else None


def _covers(pattern: str, name: str) -> bool:
    """A pattern matches whole parts of a name, so "layers.1" covers that layer and not "layers.10"."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
