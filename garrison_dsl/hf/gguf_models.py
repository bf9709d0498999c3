"""A GGUF file's config and tensors, as transformers names and lays them out."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers import modeling_gguf_pytorch_utils as processors
from transformers.integrations.gguf import read_gguf_metadata
from transformers.integrations.gguf.utils import get_gguf_conversion_mapping, is_gguf_arch_supported

from garrison_dsl.checkpoints.gguf_files import parts_of
from garrison_dsl.checkpoints.layers import Checkpoint
from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import Error, error
from garrison_dsl.hf import naming
from garrison_dsl.hf.rows import Values, rearranged


def config_of(path: Path) -> Settings:
    first = parts_of(path)[0]
    try:
        values, _ = PreTrainedConfig.get_config_dict(first.parent, gguf_file=first.name, local_files_only=True)
    except Exception as problem:  # its reader meets a missing or strange key with any class of exception
        raise _unsupported(path, problem) from None
    return Settings(values, str(path))


def for_model(model: Any, checkpoint: Checkpoint, config: Settings) -> Values:
    """transformers has weight converters for the newer architectures, and processors of arrays for the older."""
    path, values = Path(config.source), naming.values_of(checkpoint)
    architecture = read_gguf_metadata(str(parts_of(path)[0]))[0]["general.architecture"]
    if is_gguf_arch_supported(architecture):
        return naming.converted(model, values, get_gguf_conversion_mapping(architecture, model.config))
    kind = processors.TENSOR_PROCESSORS.get(architecture, processors.TensorProcessor)
    processor = kind(config=config.values)
    results: Values = {}
    try:
        names = processors.get_gguf_hf_weights_map(model, processor)
        groups: dict[str, Values] = defaultdict(dict)
        for name, value in values.items():
            groups[names.get(name) or names.get(name.removesuffix(".weight"), name)][name] = value
        for group in groups.values():
            results |= rearranged(partial(_processed, processor, names), group)
    except (NotImplementedError, RuntimeError, ValueError, KeyError) as problem:
        raise _unsupported(path, problem) from None
    return results


def _processed(processor: Any, names: dict[str, str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    results: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        done = processor.process(
            weights=array, name=name, tensor_key_mapping=names, parsed_parameters={"tensors": results}
        )
        if done.name:
            results[names.get(done.name, done.name)] = torch.from_numpy(done.weights.copy())
    return results


def _unsupported(path: Path, problem: Exception) -> Error:
    message = f"transformers cannot make a model of '{path}' ({type(problem).__name__}: {str(problem)[:300]})"
    return error(message, "upgrade transformers, or take its tensors with gq.checkpoints.read")
