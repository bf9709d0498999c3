"""Folders made of tensors that each library wrote must give that library's own dequantization."""

import json

import pytest
import torch
from checkpoints.folders import LAYER, compressed_config, in_layer, write_folder
from safetensors import safe_open
from support import golden
from support.values import assert_same

from garrison_dsl import checkpoints

LIBRARIES = ("awq", "bnb", "ct", "gptoss", "gptq", "mlx", "modelopt")
pytestmark = pytest.mark.filterwarnings("error:.*does not know")


def stored(name):
    with safe_open(golden.folder() / f"{name}.safetensors", "pt") as file:
        keys, metadata = file.keys(), file.metadata()
        tensors = {key: file.get_tensor(key) for key in keys}
    del tensors["expected"]
    return tensors, json.loads(metadata["config"])


def model_config(name, config):
    library = name.partition("_")[0]
    if library == "mlx":
        return {"quantization": config, "quantization_config": config}
    if library == "ct":
        config = compressed_config(config["format"], **config["weights"])
    if library == "bnb":
        config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": config["quant_type"]}
    if library == "gptoss":
        config = {"quant_method": "mxfp4"}
    if library == "modelopt":
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return {"quantization_config": config}


def assert_is_golden(tensor, name):
    reference = golden.load(name)
    assert_same(tensor.dequantize().to(reference.exact).float().view_as(reference.expected), reference.expected)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", [name for name in golden.NAMES if name.partition("_")[0] in LIBRARIES])
def test_a_folder_gives_its_librarys_values(name, shards, tmp_path):
    tensors, config = stored(name)
    norm = torch.randn(8)
    write_folder(tmp_path, in_layer(tensors) | {"model.norm.weight": norm}, model_config(name, config), shards)
    weights = checkpoints.read(tmp_path)
    assert torch.equal(weights.pop("model.norm.weight"), norm)
    assert list(weights) == [f"{LAYER}.down_proj" if name.startswith("gptoss") else f"{LAYER}.weight"]
    (tensor,) = weights.values()
    assert_is_golden(tensor, name)
    assert tensor.format._ir == golden.load(name).tensor.format._ir


@pytest.mark.parametrize(
    "name, file, settings",
    [
        ("modelopt_nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("gptq_int4_actorder", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": True}),
        ("gptq_int4_v2", "quantize_config.json", {"bits": 4, "group_size": 128, "format": "gptq_v2"}),
        ("awq_int4", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, tmp_path):
    write_folder(tmp_path, in_layer(stored(name)[0]), {}, files={file: settings})
    assert_is_golden(checkpoints.read(tmp_path)[f"{LAYER}.weight"], name)


def test_each_layer_takes_its_own_compressed_group(tmp_path):
    layers = {"a.q_proj": "ct_int4_sym", "b.q_proj": "ct_nvfp4", "a.up_proj": "ct_fp8_block"}
    targets = {"ct_fp8_block": "Linear", "ct_nvfp4": "re:.*q_proj$", "ct_int4_sym": "a.q_proj"}
    groups = {name: stored(name)[1] | {"targets": [target]} for name, target in targets.items()}
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    tensors = {key: value for layer, name in layers.items() for key, value in in_layer(stored(name)[0], layer).items()}
    weights = checkpoints.read(write_folder(tmp_path, tensors, {"quantization_config": config}))
    for layer, name in layers.items():
        assert_is_golden(weights[f"{layer}.weight"], name)


def test_an_mlx_layer_may_have_its_own_bits(tmp_path):
    tensors = in_layer(stored("mlx_int4")[0], "a") | in_layer(stored("mlx_int6")[0], "b")
    config = {"bits": 4, "group_size": 64, "a": True, "b": {"bits": 6, "group_size": 64}}
    weights = checkpoints.read(write_folder(tmp_path, tensors, {"quantization": config}))
    assert_is_golden(weights["a.weight"], "mlx_int4")
    assert_is_golden(weights["b.weight"], "mlx_int6")


@pytest.mark.parametrize("mode, group", [("mxfp4", 32), ("mxfp8", 32)])
def test_microscaled_folders(mode, group, tmp_path):
    tensors, _ = stored(f"torchao_{mode}")
    codes, scales = tensors["_weight_qdata"], tensors["_weight_scale"].view(torch.uint8)
    mlx = {"weight": codes.view(torch.uint32), "scales": scales}, {"quantization": {"mode": mode, "group_size": group}}
    format, key = ("mxfp4-pack-quantized", "weight_packed") if mode == "mxfp4" else ("mxfp8-quantized", "weight")
    compressed = (
        {key: codes, "weight_scale": scales},
        {"quantization_config": compressed_config(format, group_size=group)},
    )
    for folder, (tensors, config) in {"mlx": mlx, "compressed": compressed}.items():
        weights = checkpoints.read(write_folder(tmp_path / folder, in_layer(tensors), config))
        assert_is_golden(weights[f"{LAYER}.weight"], f"torchao_{mode}")
