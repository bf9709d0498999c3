"""Finds a model on disk or on the Hugging Face Hub, and has transformers build it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import torch

from garrison_dsl.checkpoints.extras import require
from garrison_dsl.errors import error

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)|(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)", re.ASCII)


def load_model(
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    static_activations: bool = False,
) -> Any:
    """The transformers model of a folder, a `.gguf` file or a name on the Hub, in eval mode, with quantized layers.

    `dtype` is that of the activations and the other weights; by default, the config's. With `static_activations`, a
    layer that has a stored scale for its input quantizes its input by that scale.
    """
    require("transformers", "loading a model")
    from garrison_dsl.hf.loading import load

    if dtype is not None and dtype not in _DTYPES:
        raise error(f"a model cannot have the dtype {dtype!r}", f"give one of {', '.join(map(str, _DTYPES))}")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as problem:
        raise error(f"cannot use the device {device!r}: {problem}", 'give one device, such as "cpu"') from None
    model = load(_located(folder), dtype, static_activations)
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    return model.to(device).eval()


def _located(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser()
    name = _HUB_NAME.fullmatch(given) if isinstance(given, str) else None
    if path.exists() or not name or (name[1] and path.suffix == ".gguf"):
        return path
    import huggingface_hub

    # Only what is read: a split GGUF file's parts, or the top folder's weights without Mistral's second copy.
    if name[3]:
        patterns = {"allow_patterns": re.sub(r"-\d{5}-of-", "-?????-of-", name[3])}
    else:
        patterns = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": ["*/*", "consolidated*"]}
    try:
        return Path(huggingface_hub.snapshot_download(name[1] or name[2], **patterns), name[3] or "")  # pyrefly: ignore
    except Exception as problem:  # the Hub's client and the libraries below it share no class of exception
        cause = " ".join(str(problem).split())[:300]
        message = f"there is no folder or file '{given}', and the Hugging Face Hub did not give it ({cause})"
        raise error(message, "check the path or the name; for a gated model, log in with `hf auth login`") from None
