"""Models as MLX, ModelOpt, bitsandbytes, AutoRound and llama.cpp store them."""

import itertools
import json
import warnings

import pytest
import torch
from checkpoints.folders import compressed_config, in_layer, packed, write_folder
from hf.tiny import (
    GPTQ,
    SIZES,
    TOKENS,
    as_gptq,
    assert_reloads,
    assert_same_logits,
    count,
    random_model,
    rounded,
    saved,
    transformers,
    twin_of,
)
from safetensors.torch import load_file, save_file
from support.checking import GPU, THOROUGH, device_of

import garrison_dsl as gq
from garrison_dsl import checkpoints
from garrison_dsl.hf.rows import Quantized, rearranged
from garrison_dsl.nn import QuantExperts, QuantLinear
from garrison_dsl.tensors.random_formats import random_quantized

pytestmark = pytest.mark.filterwarnings("error:.*does not", "error:.*dequantize", "error:these weights stay")
MLX = {"quantization": {"bits": 4, "group_size": 64}}
FP8 = torch.float8_e4m3fn


def stored_as(format, names, dense, chosen):
    """Quantizes the chosen weights, with each field under its name in `names`, and gives `dense` their values."""
    tensors, format = dict(dense), gq.loads("").format(format)
    for name in [name for name in dense if name.endswith(".weight") and dense[name].dim() == 2 and chosen(name)]:
        w = format.quantize(tensors.pop(name) * (1 + 9 * torch.rand(())))
        dense[name] = w.dequantize()
        tensors |= in_layer({names.get(own, own): field for own, field in w.fields.items()}, name[: -len(".weight")])
    return tensors


def test_mlx_stacks_experts_under_switch_mlp(tmp_path):
    sizes = SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    dense, config = saved(tmp_path, transformers.Qwen3MoeConfig(**sizes))
    tensors = stored_as("mlx", {}, dense, lambda name: "proj" in name)
    for name in [name for name in tensors if ".experts.0." in name]:
        stack = [tensors.pop(name.replace("experts.0", f"experts.{number}")) for number in range(3)]
        tensors[name.replace("experts.0", "switch_mlp")] = torch.stack(stack)
    model = checkpoints.load_model(write_folder(tmp_path / "mlx", tensors, config | MLX))
    assert count(model, QuantExperts) == 3
    assert_same_logits(model, twin_of(tmp_path, dense, config))
    assert_reloads(model, tmp_path)


@pytest.mark.parametrize("quantized", [True, False])
def test_mlx_stores_a_convolution_with_its_channels_last(quantized, tmp_path):
    sizes = SIZES | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    dense, config = saved(tmp_path, transformers.Lfm2Config(**sizes, initializer_range=0.2))
    tensors = stored_as("mlx", {}, dense, lambda name: quantized and "out_proj" in name)
    tensors["model.layers.0.conv.conv.weight"] = dense["model.layers.0.conv.conv.weight"].mT.contiguous()
    folder = write_folder(tmp_path / "mlx", {}, config | (MLX if quantized else {}))
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    assert_same_logits(checkpoints.load_model(folder), twin_of(tmp_path, dense, config))
    del tensors["model.embedding_norm.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    with pytest.raises(gq.Error, match="in this MLX checkpoint, the checkpoint lacks"):
        checkpoints.load_model(folder)


def test_norms_that_mlx_shifted_are_refused_and_gemmas_are_not(tmp_path):
    small = {"num_experts": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    dense, config = saved(tmp_path, transformers.Qwen3NextConfig(**SIZES, **small, layer_types=["full_attention"] * 2))
    with pytest.raises(gq.Error, match="in this MLX checkpoint, 1 may have been added"):
        checkpoints.load_model(write_folder(tmp_path / "mlx", dense, config | MLX))
    dense, config = saved(tmp_path, transformers.GemmaConfig(**SIZES))
    tensors = stored_as("mlx", {}, dense, lambda name: "embed" in name)
    model = checkpoints.load_model(write_folder(tmp_path / "gemma", tensors, config | MLX))
    assert isinstance(model.model.embed_tokens.weight, gq.QuantizedTensor)
    assert assert_reloads(model, tmp_path).model.embed_tokens.padding_idx == 0
    assert_same_logits(model, twin_of(tmp_path, dense, config))


def test_nemotron_hs_ungated_experts_in_nvfp4(tmp_path):
    sizes = {name: size for name, size in SIZES.items() if name != "num_hidden_layers"}
    sizes |= {"layers_block_type": ["attention", "moe"], "n_routed_experts": 3, "moe_intermediate_size": 64}
    dense, config = saved(tmp_path, transformers.NemotronHConfig(**sizes, moe_shared_expert_intermediate_size=64))
    names = {"q": "weight", "s": "weight_scale", "g": "weight_scale_2"}
    tensors = stored_as("nvfp4", names, dense, lambda name: "experts" in name)
    assert "backbone.layers.1.mixer.experts.2.up_proj.weight_scale_2" in tensors
    modelopt = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    model = checkpoints.load_model(write_folder(tmp_path / "nvfp4", tensors, config | modelopt))
    assert count(model, QuantExperts) == 2
    assert_same_logits(model, twin_of(tmp_path, dense, config))
    assert_reloads(model, tmp_path)
    assert "backbone.layers.1.mixer.experts.up_proj" in checkpoints.read(tmp_path / "saved")


def test_siglip_multiplies_by_the_weight_of_its_attentions_out_proj(tmp_path):
    sizes = {name: SIZES[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    config = transformers.SiglipVisionConfig(**sizes, num_hidden_layers=1, image_size=16, patch_size=8)
    twin = rounded(transformers.SiglipVisionModel(config).eval(), "nf4", lambda name: "out_proj" in name)
    twin.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [64, 64]}).encode()
    for name in [name for name in tensors if name.endswith("out_proj.weight")]:
        fields = gq.loads("").format("nf4").quantize(tensors[name]).fields
        tensors |= {name: fields["q"], f"{name}.absmax": fields["absmax"]}
        tensors[f"{name}.quant_state.bitsandbytes__nf4"] = torch.tensor(list(state), dtype=torch.uint8)
    config = json.loads((tmp_path / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "bitsandbytes"}
    }
    model, pixels = checkpoints.load_model(write_folder(tmp_path / "nf4", tensors, config)), torch.randn(2, 3, 16, 16)
    assert count(model, QuantLinear) == 2
    with torch.inference_mode():
        torch.testing.assert_close(model(pixels).pooler_output, twin(pixels).pooler_output, atol=1e-4, rtol=1e-4)


def static_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def static_nvfp4(x, scale):
    blocks = (x / scale).unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(max=448).to(FP8).float()
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = levels[((blocks / scales).abs()[..., None] - levels).abs().argmin(-1)]
    return (nearest * blocks.sign() * scales).flatten(-2) * scale


def with_inputs(config, **inputs):
    config["config_groups"]["group_0"]["input_activations"] = inputs
    return config


FP8_NAMES, NVFP4_NAMES = (
    {"q": "weight", "s": "weight_scale"},
    {"q": "weight", "s": "weight_scale", "g": "weight_scale_2"},
)
STATIC = {
    "fp8": ("fp8_tensor", FP8_NAMES, {"quant_method": "fp8", "activation_scheme": "static"}, static_fp8),
    "modelopt": ("nvfp4", NVFP4_NAMES, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, static_nvfp4),
    "compressed int8": (
        "int8_row",
        FP8_NAMES,
        with_inputs(compressed_config("int-quantized", strategy="channel"), type="int", num_bits=8, dynamic=False),
        lambda x, scale: (x / scale).round().clamp(-128, 127) * scale,
    ),
    "compressed nvfp4": (
        "nvfp4",
        {"q": "weight_packed", "s": "weight_scale", "g": "weight_global_scale"},
        with_inputs(
            compressed_config("nvfp4-pack-quantized", group_size=16), type="float", num_bits=4, dynamic="local"
        ),
        static_nvfp4,
    ),
}


@pytest.mark.parametrize("method", STATIC)
def test_static_scales_of_activations_are_used_when_asked(method, tmp_path):
    format, names, settings, reference = STATIC[method]
    dense, config = saved(tmp_path, transformers.LlamaConfig(**SIZES))
    name, config = "model.layers.0.mlp.up_proj", config | {"quantization_config": settings}
    tensors = stored_as(format, names, dense, lambda each: name in each)
    with pytest.raises(gq.Error, match="no static scales"):
        checkpoints.load_model(write_folder(tmp_path / "none", tensors, config), static_activations=True)
    scale = {"input_global_scale": 256.0} if method == "compressed nvfp4" else {"input_scale": 1 / 256}
    folder = write_folder(
        tmp_path / "static", tensors | in_layer({k: torch.tensor(v) for k, v in scale.items()}, name), config
    )
    assert checkpoints.load_model(folder).get_submodule(name).activations is None
    model, x = checkpoints.load_model(folder, static_activations=True), torch.randn(5, 64)
    layer = model.get_submodule(name)
    wanted = reference(x, 1 / 256) @ layer.weight.dequantize().T
    assert (
        (layer(x) - wanted).abs().max() < 1e-4 * wanted.abs().max() < (layer(x) - x @ layer.weight.dequantize().T).max()
    )
    assert assert_reloads(model, tmp_path).get_submodule(name).input_scale == 1 / 256


@pytest.mark.parametrize("packing", ["auto_round:auto_gptq", "auto_round", "auto_round:auto_awq"])
def test_auto_round(packing, tmp_path):
    dense, config = saved(tmp_path, transformers.LlamaConfig(**SIZES))
    tensors = dict(dense)
    for part, group in (("0.mlp.up_proj", 32), ("1.mlp.up_proj", 64), ("0.mlp.down_proj", 16)):
        codes, zeros = torch.randint(16, (64, 64)), torch.randint(1, 16, (64 // group, 64))
        scales, name = (torch.rand(64 // group, 64) / 50).half(), f"model.layers.{part}"
        del tensors[f"{name}.weight"]
        dense[f"{name}.weight"] = (
            (codes - zeros.repeat_interleave(group, 0)) * scales.float().repeat_interleave(group, 0)
        ).t()
        if "awq" in packing:
            order = torch.arange(64).view(8, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            words = {"qweight": packed(codes[:, order], 4), "qzeros": packed(zeros[:, order], 4)}
        else:
            words = {"qweight": packed(codes.t(), 4).t(), "qzeros": packed(zeros - int("gptq" in packing), 4)}
        tensors |= in_layer(words | {"scales": scales}, name)
    extras = {"model.layers.1.mlp.up_proj": {"group_size": 64}, "down_.*": {"group_size": 16}, "lm_head": {"bits": 16}}
    settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "sym": False}
    settings |= {"data_type": "int", "autoround_version": "0.16.1", "extra_config": extras}
    model = checkpoints.load_model(
        write_folder(tmp_path / "rounded", tensors, config | {"quantization_config": settings})
    )
    assert count(model, QuantLinear) == 3
    assert_same_logits(model, twin_of(tmp_path, dense, config))


def write_gguf(path, model, architecture, grids=(), **counts):
    """Under llama.cpp's names. Its reader permutes some rows, so the reference is what transformers reads back.

    The package cannot quantize to `grids`, so matrices take those types in turn, with random codes.
    """
    gguf, turns = pytest.importorskip("gguf"), itertools.cycle(grids)
    writer = gguf.GGUFWriter(path, architecture)
    counts |= {"block_count": model.config.num_hidden_layers, "embedding_length": model.config.hidden_size}
    counts["feed_forward_length"] = model.config.intermediate_size
    counts |= {"attention.head_count": 4, "attention.head_count_kv": 4, "vocab_size": 64, "context_length": 64}
    for key, value in counts.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_token_list([str(number) for number in range(64)])
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[architecture], model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        layer = name.split(".")[2] if ".experts." in name else None
        parts = ("gate", "up") if "gate_up" in name else ("down",)
        keys = (
            [f"blk.{layer}.ffn_{part}_exps.weight" for part in parts] if layer else [names.get_name(name, (".weight",))]
        )
        for key, values in zip(keys, weight.detach().chunk(len(keys), -2) if layer else [weight.detach()]):
            is_plain = values.dim() == 1 or "gate_inp" in key
            if grids and not is_plain:
                w = random_quantized(gq.loads("").format(grid := next(turns))._ir, values.shape)
                kind = gguf.GGMLQuantizationType[grid.upper()]
                writer.add_tensor(key, w.fields["blocks"].flatten(1).numpy(), raw_dtype=kind)
                continue
            kind = gguf.GGMLQuantizationType["F32" if is_plain else "Q4_0" if "ffn_up" in key else "Q8_0"]
            writer.add_tensor(key, gguf.quants.quantize(values.contiguous().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
def test_a_gguf_file_matches_transformers_dequantized_model(architecture, tmp_path):
    if architecture == "llama":
        original, counts = random_model(tie_word_embeddings=True, initializer_range=0.2), {}
    else:
        original = random_model("Qwen3Moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=768)
        counts = {"expert_count": 3, "expert_used_count": 2, "attention.key_length": 16}
        counts["expert_feed_forward_length"] = 768
    path = write_gguf(tmp_path / "model.gguf", original, architecture, **counts)
    model = checkpoints.load_model(path)
    floats = [name for name, each in model.named_parameters() if not isinstance(each, gq.QuantizedTensor)]
    assert all("norm" in name or name.endswith("gate.weight") for name in floats)
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name))
    assert_reloads(model, tmp_path)


@pytest.mark.parametrize("place", ["cpu", GPU])
def test_a_gguf_file_of_grids_generates_what_transformers_dequantized_model_does(place, tmp_path):
    if place == "cpu" and not THOROUGH:
        pytest.skip("compiles a kernel for each type: set GARRISON_THOROUGH=1")
    grids = ["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq1_s", "iq1_m", "tq1_0"]
    original = random_model(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
    # Random codes decode to values near 1. Attention over scores that large would turn any rounding into other tokens.
    original.model.layers[0].input_layernorm.weight.data /= 32
    path = write_gguf(tmp_path / "model.gguf", original, "llama", grids)
    model = checkpoints.load_model(path, device=device_of(place), dtype=torch.bfloat16)
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    assert {each.format.name for each in model.parameters() if isinstance(each, gq.QuantizedTensor)} == set(grids)
    tokens = model.generate(TOKENS[:1].to(model.device), max_new_tokens=6, do_sample=False).cpu()
    logits = twin(tokens).logits[0, -7:-1].detach()
    shortfall = logits.amax(1) - logits.gather(1, tokens[0, -6:, None])[:, 0]  # bfloat16 may break a near tie
    assert (shortfall < 0.05 * logits.std()).all() and len(tokens[0, -6:].unique()) > 3
    if place == "cpu":  # in the file's own float type, no tie may break
        models = checkpoints.load_model(path), twin
        exact = [each.generate(TOKENS[:1], max_new_tokens=6, do_sample=False) for each in models]
        assert torch.equal(*exact) and len(exact[0].unique()) > 6


def test_a_gguf_file_of_an_unknown_architecture(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", random_model(), "xverse")
    with pytest.raises(gq.Error, match="transformers cannot make a model of .*xverse"):
        checkpoints.load_model(path)


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    dense, config = saved(tmp_path, transformers.LlamaConfig(**SIZES))
    folder = write_folder(tmp_path / "gptq", as_gptq(dense, lambda name: "up_proj" in name), config | GPTQ)
    write_gguf(folder / "tiny.gguf", random_model(), "llama")

    def download(name, **patterns):
        if name != "someone/tiny":
            raise OSError("404 Not Found")
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = checkpoints.load_model("someone/tiny")
    assert count(model, QuantLinear) == 2 and model.name_or_path == "someone/tiny"
    assert count(checkpoints.load_model("someone/tiny/tiny.gguf"), QuantLinear) == 15
    for name, message in (("someone/other", "404 Not Found"), ("./someone/tiny", "no folder"), ("a.gguf", "no folder")):
        with pytest.raises(gq.Error, match=message):
            checkpoints.load_model(name)


MOVES = {
    "permuted": lambda a, b: a.view(4, 2, 8, -1).transpose(1, 2).reshape(64, -1),
    "halved": lambda a, b: b.chunk(2)[1],
    "stacked and joined": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1),
    "transposed": lambda a, b: a.T,
    "columns interleaved": lambda a, b: a.view(64, -1, 2).mT.reshape(64, -1),
    "columns joined": lambda a, b: torch.cat([a, b], 1),
    "columns rolled": lambda a, b: a.roll(1, 1),
    "shifted": lambda a, b: a - 1,
    "summed": lambda a, b: a + b,
}


@pytest.mark.parametrize("format", ["nvfp4", "q4_0", "nf4", "awq(32)", "per_block(int8, rows = 32, cols = 32)"])
@pytest.mark.parametrize("move", MOVES)
def test_codes_follow_what_only_moves_rows(move, format):
    inputs = {name: Quantized((gq.loads("").format(format).quantize(torch.randn(64, 64)),)) for name in "ab"}
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = rearranged(lambda tensors: {"y": MOVES[move](**tensors)}, inputs)["y"]
    follows = move in ("halved", "stacked and joined", "transposed") or (
        move == "permuted" and format in ("nvfp4", "q4_0")
    )
    assert isinstance(result, Quantized) == follows != bool(caught)
    assert torch.equal(
        result.dequantize() if follows else result, MOVES[move](*(each.dequantize() for each in inputs.values()))
    )
