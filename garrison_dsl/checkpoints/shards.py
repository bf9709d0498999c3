"""The tensors of a folder's safetensors files, mapped from disk."""

from __future__ import annotations

import re
from pathlib import Path, PureWindowsPath

import safetensors
import safetensors.torch
from torch import Tensor

from garrison_dsl.checkpoints.settings import Settings
from garrison_dsl.errors import error

_PICKLES = ("*.bin", "*.pt", "*.pth")
_SHARD = re.compile(r"(.*)-\d+-of-\d+(\..*)?\.safetensors")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    files = [path for path in sorted(folder.glob("[!.]*.safetensors")) if path.is_file()]
    shards = [match for path in files if (match := _SHARD.fullmatch(path.name))]
    indexes = sorted(folder.glob("[!.]*.safetensors.index*.json"))
    entries = [path for path in files if not _SHARD.fullmatch(path.name)] + indexes
    if entries:
        entry = _main_entry(entries)
        return _read_shards(entry) if entry in indexes else read_file(entry)
    if shards:
        index = f"{shards[0][1]}.safetensors.index.json"
        raise error(f"'{folder}' has shards, but no {index}", "copy the index into the folder")
    if pickles := [path.name for pattern in _PICKLES for path in sorted(folder.glob(pattern))]:
        message = f"'{folder}' has only pickled weights, such as '{pickles[0]}', and loading those can run code"
        raise error(message, "use a copy of the checkpoint that is saved as safetensors")
    raise error(f"'{folder}' has no .safetensors file", "give a checkpoint's folder, or the path of a .gguf file")


def is_from_mlx(folder: Path) -> bool:
    """MLX marks its files, whether or not it quantized them."""
    for path in sorted(folder.glob("model*.safetensors"))[:1]:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == "mlx"
    return False


def _main_entry(entries: list[Path]) -> Path:
    """The file or index that transformers or diffusers would load, or else the only one that there is."""
    for stem in ("model", "diffusion_pytorch_model"):
        for name in (f"{stem}.safetensors", f"{stem}.safetensors.index.json"):
            if (path := entries[0].with_name(name)) in entries:
                return path
    # An index may name shards that are not numbered, so it goes before the files beside it.
    entries = [path for path in entries if path.suffix == ".json"] or entries
    if len(entries) > 1:
        message = f"'{entries[0].parent}' holds several checkpoints: {', '.join(path.name for path in entries[:4])}"
        raise error(message, "keep one of them in the folder")
    return entries[0]


def _read_shards(index: Path) -> dict[str, Tensor]:
    homes = Settings.load(index).section("weight_map").values
    if not homes:
        raise error(f"'{index}' has no weight_map", "copy the index again")
    for shard in homes.values():
        if not _stays_inside(shard):
            message = f"'{index}' names {shard!r}, which is not a file inside its folder"
            raise error(message, "put the shards in the folder, and name them relative to it")
    names = sorted(set(homes.values()))
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        message = f"'{index.parent}' lacks {len(missing)} of its {len(names)} shards, first '{missing[0]}'"
        raise error(message, "finish the download")
    shards = {name: read_file(index.parent / name) for name in names}
    for name, shard in homes.items():
        if name not in shards[shard]:
            message = f"'{index}' places '{name}' in '{shard}', which does not hold it"
            raise error(message, "copy the index and the shards from one revision")
    return {name: shards[shard][name] for name, shard in homes.items()}


def _stays_inside(shard: object) -> bool:
    """Judged by the name alone, since the files of a Hugging Face cache are links that lead out of the folder."""
    if not isinstance(shard, str):
        return False
    path = PureWindowsPath(shard)  # splits at both kinds of slash
    return not path.anchor and ".." not in path.parts


def read_file(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except OSError as problem:
        raise error(f"cannot read '{path}': {problem.strerror or problem}", "check its permissions") from None
    except safetensors.SafetensorError as problem:
        message = f"'{path}' is not a whole safetensors file ({problem})"
        raise error(message, "if it was cut off, or is a Git LFS pointer, download it again") from None
