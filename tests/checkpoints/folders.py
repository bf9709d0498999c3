"""Writes checkpoint folders."""

import json

import torch
from safetensors.torch import save_file

LAYER = "model.layers.0.mlp.up_proj"


def write_folder(folder, tensors, config, shards=1, files=None):
    """Tensors are dealt out in turn, so a layer's fields land in different shards."""
    folder.mkdir(exist_ok=True)
    homes = {name: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors" for n, name in enumerate(tensors)}
    files = {"config.json": config, **(files or {})}
    if shards == 1:
        homes = dict.fromkeys(tensors, "model.safetensors")
    else:
        files["model.safetensors.index.json"] = {"weight_map": homes}
    for shard in set(homes.values()):
        save_file({name: tensors[name].contiguous().clone() for name in homes if homes[name] == shard}, folder / shard)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def in_layer(tensors, layer=LAYER):
    return {f"{layer}.{name}": tensor for name, tensor in tensors.items()}


def compressed_config(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def packed(codes, bits):
    """The last axis as a little-endian stream of bits, in int32 words."""
    stream = (codes.long().unsqueeze(-1) >> torch.arange(bits) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).to(torch.int32)


def random_gptq(rows, columns, bits=4, group=32):
    """A version 1 layer's tensors, and its values."""
    codes, zeros = torch.randint(2**bits, (rows, columns)), torch.randint(1, 2**bits, (columns // group, rows))
    scales = ((torch.rand(columns // group, rows) + 0.5) / 2**bits / 4).half()
    groups = torch.arange(columns, dtype=torch.int32) // group
    tensors = {"qweight": packed(codes, bits).t(), "qzeros": packed(zeros - 1, bits), "scales": scales, "g_idx": groups}
    return tensors, (codes - zeros[groups].t()) * scales[groups].t().float()
