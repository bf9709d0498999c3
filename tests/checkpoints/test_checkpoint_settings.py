"""Every method's folder, with settings that other writers add and with each setting or tensor spoilt."""

import copy
import json
import warnings

import pytest
import torch
from checkpoints.folders import LAYER, compressed_config, in_layer, packed, random_gptq, write_folder

import garrison_dsl as gq
from garrison_dsl import checkpoints
from garrison_dsl.checkpoints import reading

FP8, WEIGHT = torch.float8_e4m3fn, f"{LAYER}.weight"


def samples():
    """A config, and a layer of 32 by 64, for each way of storing one."""
    codes, nibbles = torch.randn(32, 64).to(FP8), torch.randint(256, (32, 32), dtype=torch.uint8)
    words, scales = nibbles.view(torch.int32), torch.rand(32, 2).half()
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [32, 64]}
    state = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    awq = {"qweight": words.view(64, 4), "qzeros": packed(torch.full((2, 32), 8), 4), "scales": scales.t()}
    return {
        "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, random_gptq(32, 64)[0]),
        "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}, awq),
        "fp8": (
            {"quant_method": "fp8", "weight_block_size": [1, 32], "weight_scale_semantics": "inverse"},
            {"weight": codes, "weight_scale_inv": scales},
        ),
        "modelopt": (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
            {"weight": nibbles, "weight_scale": codes[:, :4], "weight_scale_2": torch.ones(())},
        ),
        "compressed": (
            compressed_config("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=True),
            {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor([32, 64])}
            | {"weight_g_idx": torch.arange(64) % 2},
        ),
        "bitsandbytes": (
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
            {"weight": nibbles.view(-1, 1), "weight.absmax": torch.rand(32)}
            | {"weight.quant_state.bitsandbytes__nf4": state},
        ),
        "mxfp4": (
            {"quant_method": "mxfp4"},
            {"w_blocks": nibbles.view(1, 32, 2, 16), "w_scales": nibbles[None, :, :2]},
        ),
        "mlx": (
            {"mode": "affine", "bits": 4, "group_size": 32},
            {"weight": words.view(torch.uint32), "scales": scales, "biases": scales},
        ),
        "mlx_mxfp4": ({"mode": "mxfp4"}, {"weight": words.view(torch.uint32), "scales": nibbles[:, :2]}),
    }


METHODS = pytest.mark.parametrize("method", list(samples()))


def folder_of(path, method, config, tensors, **options):
    key = "quantization" if method.startswith("mlx") else "quantization_config"
    return write_folder(path, in_layer(tensors), {key: config}, **options)


def objects_in(config):
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from objects_in(value)


@METHODS
def test_an_unknown_setting_is_named_at_any_depth(method, tmp_path):
    config, tensors = samples()[method]
    with warnings.catch_warnings(action="error"):
        checkpoints.read(folder_of(tmp_path, method, config | {"unset": None}, tensors))
    for settings in objects_in(config):
        if "group_0" not in settings:
            settings["codes_are_negated"] = 1
            with pytest.warns(UserWarning, match="codes_are_negated = 1"):
                checkpoints.read(folder_of(tmp_path, method, config, tensors))
            del settings["codes_are_negated"]


@pytest.mark.parametrize(
    "name, options",
    [
        ("GPTQConfig", {"bits": 4, "group_size": 32}),
        ("AwqConfig", {"group_size": 32}),
        ("FineGrainedFP8Config", {}),
        ("FbgemmFp8Config", {}),
        ("Mxfp4Config", {}),
        ("BitsAndBytesConfig", {"load_in_4bit": True}),
    ],
)
def test_what_transformers_writes_gets_no_warning(name, options, tmp_path):
    config = json.loads(getattr(pytest.importorskip("transformers"), name)(**options).to_json_string(use_diff=False))
    with warnings.catch_warnings(action="error"):
        assert list(checkpoints.read(write_folder(tmp_path, {"x": torch.ones(1)}, {"quantization_config": config})))


@METHODS
@pytest.mark.filterwarnings("ignore:.*does not know")
def test_a_spoilt_setting_or_tensor_loads_or_is_refused(method, tmp_path, monkeypatch):
    config, tensors = samples()[method]
    cases = []
    for settings in objects_in(config):
        for key, kept in list(settings.items()):
            for settings[key] in (2**70, 2**31 - 1, -1, 0, 1.5, float("nan"), "x", [2**70, 1], {"a": 1}, True, None):
                cases.append((copy.deepcopy(config), tensors))
            settings[key] = kept
    dtypes = (FP8, torch.bool, torch.uint8, torch.uint32, torch.int64, torch.float64, torch.complex64)
    for name, tensor in tensors.items():
        others = [torch.ones(tensor.shape).to(dtype) for dtype in dtypes]
        others += [tensor.flatten()[0], tensor.flatten()[:0], tensor.flatten()[:3], tensor[None, None]]
        others += [torch.full(tensor.shape, value) for value in (2**40, -5, float("nan"))]
        cases += [(config, tensors | {name: other}) for other in others]
    refused = 0
    for settings, layer in cases:
        monkeypatch.setattr(reading, "read_tensors", lambda folder, layer=layer: in_layer(layer))
        try:
            for weight in checkpoints.read(folder_of(tmp_path, method, settings, {})).values():
                assert not isinstance(weight, gq.QuantizedTensor) or weight.dequantize().shape == weight.shape
        except gq.Error as problem:
            assert "download" not in str(problem)
            refused += 1
    assert refused > len(cases) / 3


@pytest.mark.parametrize(
    "changes, field, message",
    [
        ({"group_size": 2**70}, None, f"group_size = {2**70}"),
        ({}, torch.ones(64).to(FP8), "g_idx' must hold integers"),
        ({}, torch.arange(64) // 32 + 2**32, "g_idx names groups outside"),
    ],
)
def test_the_refusal_names_what_is_wrong(changes, field, message, tmp_path):
    config, tensors = samples()["gptq"]
    with pytest.raises(gq.Error, match=message):
        checkpoints.read(
            folder_of(tmp_path, "gptq", config | changes, tensors if field is None else tensors | {"g_idx": field})
        )


@pytest.mark.parametrize("overridden", [False, True])
@pytest.mark.parametrize("method, block", [("tensor", (32, 64)), ("row", (1, 64)), ("block", (16, 32))])
def test_gptqmodels_fp8_scales_divide(method, block, overridden, tmp_path):
    values, (rows, columns) = torch.randn(32, 64) / 50, block
    scales = 448 / values.view(32 // rows, rows, -1, columns).abs().amax((1, 3))
    spread = torch.kron(scales, torch.ones(block))
    codes = (values * spread).to(FP8)
    own = {"weight_scale_semantics": "inverse", "weight_scale_method": method}
    own |= {"weight_block_size": block} if method == "block" else {}
    config = {"quant_method": "fp8", "format": "float8_e4m3fn", "bits": 8}
    config |= {"weight_block_size": [128, 128], "dynamic": {".*up_proj": own}} if overridden else own
    weights = checkpoints.read(
        folder_of(tmp_path, "fp8", config, {"weight": codes, "weight_scale_inv": scales.squeeze()})
    )
    assert torch.equal(weights[WEIGHT].dequantize(), codes.float() / spread)
    torch.testing.assert_close(weights[WEIGHT].dequantize(), values, rtol=0.07, atol=1e-5)


def test_symmetric_awq_reads_its_stored_zero_points(tmp_path):
    codes, scales = torch.randint(16, (64, 32)), torch.rand(2, 32).half()
    interleaved = codes.view(64, 4, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
    tensors = {"qweight": packed(interleaved, 4), "qzeros": packed(torch.full((2, 32), 8), 4), "scales": scales}
    config = samples()["awq"][0] | {"zero_point": False, "group_size": 64, "dynamic": {".*up": {"group_size": 32}}}
    weights = checkpoints.read(folder_of(tmp_path, "awq", config, tensors))
    assert torch.equal(weights[WEIGHT].dequantize(), ((codes - 8) * scales.float().repeat_interleave(32, 0)).t())


def test_a_modelopt_entry_covers_the_layers_below_it(tmp_path):
    experts, codes = "model.layers.0.mlp.experts", torch.randn(8, 16).to(FP8)
    fp8 = {"weight": codes, "weight_scale": torch.tensor(2.0)}
    tensors = in_layer(samples()["modelopt"][1], f"{experts}.1.up_proj") | in_layer(fp8, f"{experts}.10.up_proj")
    listed = {experts: {"quant_algo": "FP8"}, f"{experts}.1": {"quant_algo": "NVFP4", "group_size": 16}}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    weights = checkpoints.read(write_folder(tmp_path, tensors, {"quantization_config": config}))
    assert weights[f"{experts}.1.up_proj.weight"].format == gq.loads("").format("std.mx.nvfp4")
    assert torch.equal(weights[f"{experts}.10.up_proj.weight"].dequantize(), codes.float() * 2)
    with pytest.raises(gq.Error, match="does not give .*experts_shared.quant_algo"):
        checkpoints.read(write_folder(tmp_path, in_layer(fp8, f"{experts}_shared"), {"quantization_config": config}))


@pytest.mark.parametrize(
    "index",
    ["diffusion_pytorch_model.safetensors.index.json", "model.safetensors.index.fp16.json", "a.safetensors.index.json"],
)
def test_an_index_of_any_name(index, tmp_path):
    config, tensors = samples()["bitsandbytes"]
    wanted = checkpoints.read(folder_of(tmp_path, "bitsandbytes", config, tensors, shards=2))[WEIGHT].dequantize()
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / index)
    (tmp_path / f"._{index}").write_bytes(b"\0\5\x16\7")  # macOS leaves these on other file systems
    assert torch.equal(checkpoints.read(tmp_path)[WEIGHT].dequantize(), wanted)


def test_several_checkpoints_in_one_folder(tmp_path):
    for name, value in (("b", 1.0), ("a", 2.0)):
        write_folder(tmp_path, {"x": torch.tensor(value)}, {})
        (tmp_path / "model.safetensors").rename(tmp_path / f"{name}.safetensors")
    with pytest.raises(gq.Error, match="several checkpoints: a.safetensors, b.safetensors"):
        checkpoints.read(tmp_path)
    (tmp_path / "b.safetensors").rename(tmp_path / "diffusion_pytorch_model.safetensors")
    assert checkpoints.read(tmp_path)["x"] == 1
