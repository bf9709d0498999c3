"""Tiny random models must give the logits of twins that transformers loads from the dequantized weights."""

import copy
import re
import sys

import pytest
import torch
from checkpoints.folders import in_layer, packed, write_folder
from hf.tiny import (
    GPTQ,
    SIZES,
    TOKENS,
    as_gptq,
    assert_reloads,
    assert_same_logits,
    count,
    saved,
    transformers,
    twin_of,
)
from support.command import ROOT

import garrison_dsl as gq
from garrison_dsl import checkpoints
from garrison_dsl.nn import QuantExperts, QuantLinear

pytestmark = pytest.mark.filterwarnings("error:.*does not use")


@pytest.fixture
def llama(tmp_path):
    dense, config = saved(tmp_path, transformers.LlamaConfig(**SIZES, attention_bias=True, tie_word_embeddings=True))
    return as_gptq(dense, lambda name: "_proj" in name), dense, config


def test_awq_divides_an_activation_by_its_stored_scales(tmp_path):
    sizes = {name: size for name, size in SIZES.items() if name not in ("head_dim", "num_key_value_heads")}
    dense, config = saved(tmp_path, transformers.GPTNeoXConfig(**sizes, initializer_range=0.2))
    scales, mlp = 1 + 3 * torch.rand(64), "gpt_neox.layers.0.mlp"
    scaled = {f"{mlp}.act.scales": scales, f"{mlp}.dense_4h_to_h.weight": dense[f"{mlp}.dense_4h_to_h.weight"] * scales}
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}
    model = checkpoints.load_model(write_folder(tmp_path / "awq", dense | scaled, config | awq))
    assert_reloads(model, tmp_path)
    assert_same_logits(model, twin_of(tmp_path, dense, config))


def test_a_llama_matches_its_twin(llama, tmp_path):
    tensors, dense, config = llama
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(64)
    tensors["model.layers.0.mlp.up_proj.input_scale"] = torch.ones(())
    files = {"generation_config.json": {"max_new_tokens": 3}}
    model = checkpoints.load_model(write_folder(tmp_path / "gptq", tensors, config | GPTQ, shards=3, files=files))
    twin = twin_of(tmp_path, dense, config)
    assert count(model, QuantLinear) == 14 and not model.training
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, twin)
    assert torch.equal(model.generate(TOKENS), twin.generate(TOKENS, max_new_tokens=3))


def test_no_dense_weight_is_made(llama, tmp_path):
    tensors, _, config = llama
    folder, made = write_folder(tmp_path / "gptq", tensors, config | GPTQ), set()

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
                made.add((result.dtype, result.numel() if result.is_contiguous() else 0, result.data_ptr()))
            return result

    with Recorder():
        model = checkpoints.load_model(folder, dtype=torch.bfloat16)
    assert model.dtype == torch.bfloat16 and model.model.rotary_emb.inv_freq.dtype == torch.float32
    matrices = sorted(str(dtype) for dtype, size, _ in made if size >= 64 * 64)
    assert matrices == ["torch.bfloat16", "torch.float32"]  # the embedding, as converted and as stored


@pytest.mark.filterwarnings("ignore:.*dequantizes")
def test_a_quantized_embedding_with_a_tied_head(tmp_path):
    dense, config = saved(tmp_path, transformers.LlamaConfig(**SIZES, tie_word_embeddings=True))
    codes, scales, biases = torch.randint(16, (64, 64)), torch.rand(64, 1) / 50, -torch.rand(64, 1) / 8
    fields = {"weight": packed(codes, 4).view(torch.uint32), "scales": scales, "biases": biases}
    mlx = {"quantization": {"bits": 4, "group_size": 64}}
    model = checkpoints.load_model(
        write_folder(tmp_path / "mlx", dense | in_layer(fields, "model.embed_tokens"), config | mlx)
    )
    twin = twin_of(tmp_path, dense | {"model.embed_tokens.weight": codes * scales + biases}, config)
    assert isinstance(model.lm_head, QuantLinear) and model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, twin)
    halved = copy.deepcopy(model).half()
    assert halved.lm_head.weight is halved.model.embed_tokens.weight and halved(TOKENS).logits.dtype == torch.float16
    with pytest.raises(gq.Error, match="cannot change its shape"):
        model.resize_token_embeddings(70, mean_resizing=False)
    # The first release dequantized the embedding, so its states have that in floats.
    state = {name: each for name, each in model.state_dict().items() if "embed_tokens" not in name}
    model.load_state_dict(twin.state_dict() | state | {"lm_head.weight": model.lm_head.weight})
    assert_same_logits(model, twin)
    assert_reloads(model, tmp_path)


def test_gpt2s_transposed_layers(tmp_path):
    dense, config = saved(tmp_path, transformers.GPT2Config(vocab_size=64, n_embd=64, n_inner=64, n_layer=1, n_head=4))
    tensors = as_gptq(dense, lambda name: "c_proj" in name, transposed=True)
    model = checkpoints.load_model(write_folder(tmp_path / "gptq", tensors, config | GPTQ))
    assert count(model, QuantLinear) == 2
    assert_reloads(model, tmp_path)
    assert_same_logits(model, twin_of(tmp_path, dense, config))


def test_experts_that_are_stored_one_by_one(tmp_path):
    dense, config = saved(tmp_path, transformers.MixtralConfig(**SIZES, num_local_experts=3))
    tensors = as_gptq(dense, lambda name: "layers.0.block_sparse_moe.experts" in name)
    model = checkpoints.load_model(write_folder(tmp_path / "gptq", tensors, config | GPTQ))
    assert count(model, QuantExperts) == 3
    assert_reloads(model, tmp_path)
    assert_same_logits(model, twin_of(tmp_path, dense, config))


def test_one_expert_with_a_zero_point_of_0_and_one_with_shuffled_groups(tmp_path):
    dense, config = saved(tmp_path, transformers.MixtralConfig(**SIZES, num_local_experts=3))
    tensors = as_gptq(dense, lambda name: "layers.0.block_sparse_moe.experts" in name)
    experts = "model.layers.0.block_sparse_moe.experts"
    tensors[f"{experts}.1.w1.qzeros"][0, 0] |= 15
    tensors[f"{experts}.2.w2.g_idx"] = tensors[f"{experts}.2.w2.g_idx"].flip(0)
    for layer in (f"{experts}.1.w1", f"{experts}.2.w2"):
        fields = {name: tensors[f"{layer}.{name}"] for name in ("qweight", "qzeros", "scales", "g_idx")}
        w = gq.loads("").format("std.affine.gptq_carry(4, 32)").bind(fields, (64, 64))
        dense[f"{layer}.weight"] = w.dequantize()
    act_order = {"quantization_config": GPTQ["quantization_config"] | {"desc_act": True}}
    model = checkpoints.load_model(write_folder(tmp_path / "gptq", tensors, config | act_order))
    assert_same_logits(model, twin_of(tmp_path, dense, config))


def test_a_tied_pair_may_be_stored_under_either_name(llama, tmp_path):
    tensors, dense, config = llama
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    model = checkpoints.load_model(write_folder(tmp_path / "gptq", tensors, config | GPTQ))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, twin_of(tmp_path, dense, config))


def test_a_router_with_its_own_forward_is_dequantized(tmp_path):
    dense, config = saved(tmp_path, transformers.PhimoeConfig(**SIZES, num_local_experts=64))
    tensors = as_gptq(dense, lambda name: name.endswith(("gate.weight", "q_proj.weight")))
    model = checkpoints.load_model(write_folder(tmp_path / "gptq", tensors, config | GPTQ))
    assert count(model, QuantLinear) == 2 and isinstance(model.model.layers[0].mlp.router, torch.nn.Linear)
    assert_same_logits(model, twin_of(tmp_path, dense, config))


def test_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = SIZES | {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2}
    dense, config = saved(tmp_path, transformers.GptOssConfig(**sizes))
    tensors = dict(dense)
    for name in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
        rows = tensors.pop(name).shape[2]
        blocks = torch.randint(256, (3, rows, 2, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, (3, rows, 2), dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dense[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    mxfp4 = {"quantization_config": {"quant_method": "mxfp4"}}
    model = checkpoints.load_model(write_folder(tmp_path / "mxfp4", tensors, config | mxfp4))
    assert count(model, QuantExperts) == 2
    assert_reloads(model, tmp_path)
    assert_same_logits(model, twin_of(tmp_path, dense, config))


@pytest.mark.parametrize(
    "lost, changes, message",
    [
        ("model.norm.weight", {}, "lacks 'model.norm.weight'"),
        ("model.layers.1.self_attn.q_proj.bias", {}, "lacks 'model.layers.1.self_attn.q_proj.bias'"),
        ("", {"intermediate_size": 96}, r"gate_proj.weight' the shape \[96, 64\]"),
        ("", {"vocab_size": 50}, r"'model.embed_tokens.weight' the shape \[50, 64\]"),
        ("", {"architectures": ["pipeline"]}, "no model class for 'pipeline'"),
        ("", {"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}, "own code is never run"),
        ("", {"hidden_act": "new"}, 'cannot use hidden_act = "new" in'),
        ("", {"rope_parameters": {"rope_type": "new"}}, 'cannot use rope_parameters.rope_type = "new" in'),
        ("", {"pad_token_id": 64}, "pad_token_id = 64"),
        ("", {"num_attention_heads": 0}, "num_attention_heads = 0"),
        ("", {"hidden_size": 2**70}, f"hidden_size = {2**70}"),
        ("", {"num_hidden_layers": 10**9}, "num_hidden_layers = 1000000000"),
        ("", {"dtype": "new"}, 'dtype = "new"'),
        ("", {"architectures": 5}, "architectures = 5"),
    ],
)
def test_a_folder_that_does_not_fit_its_model(lost, changes, message, llama, tmp_path):
    tensors, _, config = llama
    tensors.pop(lost, None)
    with pytest.raises(gq.Error, match=message):
        checkpoints.load_model(write_folder(tmp_path / "gptq", tensors, config | GPTQ | changes))


@pytest.mark.parametrize("options", [{"device": "auto"}, {"dtype": torch.int8}])
def test_a_wrong_option_is_refused_before_reading(options, tmp_path):
    with pytest.raises(gq.Error, match=f"the {next(iter(options))} "):
        checkpoints.load_model(tmp_path, **options)


def test_unused_tensors_are_named(llama, tmp_path):
    tensors, _, config = llama
    with pytest.warns(UserWarning, match="does not use 'model.extra'"):
        checkpoints.load_model(write_folder(tmp_path / "gptq", tensors | {"model.extra": torch.ones(1)}, config | GPTQ))


def test_a_missing_package_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(gq.Error, match=r"garrison-dsl\[transformers\]"):
        checkpoints.load_model(tmp_path)


def test_the_manuals_code_runs(llama, tmp_path):
    pytest.importorskip("torchao")
    tensors, _, config = llama
    scope = {"folder": write_folder(tmp_path / "gptq", tensors, config | GPTQ)}
    page = (ROOT / "docs/checkpoints.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    assert scope["tokens"].shape[1] > 3 and isinstance(scope["layer"], QuantLinear) and scope["y"].shape == (16, 64)
