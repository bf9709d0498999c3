"""Serves tiny random models with vLLM itself. `make test-vllm` installs it; without it, these tests skip.

The reference is transformers' float model of the same values, and vLLM's own kernels.
"""

import contextlib
import importlib.util
import json
import os

import pytest
import torch
from checkpoints.folders import compressed_config, in_layer, write_folder
from hf.tiny import GPTQ, as_gptq, is_projection, random_model, rounded, saved, transformers, twin_of
from support.command import ROOT

import garrison_dsl as gq

if not importlib.util.find_spec("vllm").origin:  # this folder has the same name, but no file of its own
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
# One worker runs in this process, and two may share a core, because each new process takes many seconds to start.
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}

import vllm  # noqa: E402
from vllm.distributed import cleanup_dist_env_and_memory  # noqa: E402

# The vocabulary needs padding, and the one head of K and V is repeated on two workers.
SIZES = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 1}
SIZES |= {"initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MOE = SIZES | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}
PROMPTS, NEW_TOKENS = [[3, 14, 15, 92, 65, 35], [89, 79]], 6
FLOAT5 = ROOT / "examples/float5.gq"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # or an eager engine would still compile its sampler


@contextlib.contextmanager
def engine(folder, **options):
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    # Given the class, vLLM does not start a process to inspect it.
    vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
    usual = {"quantization": "garrison", "dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
    usual |= {"max_model_len": 32, "kv_cache_memory_bytes": 2**22, "max_logprobs": -1, "enable_prefix_caching": False}
    llm = None
    try:
        llm = vllm.LLM(str(folder), **usual | options)
        yield llm
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generated(folder, **options):
    """For each prompt, its greedy tokens and the log-probability of every token at each step."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=-1, ignore_eos=True, detokenize=False)
    with engine(folder, **options) as llm:
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
    return [
        (
            list(output.token_ids),
            torch.tensor([[step[token].logprob for token in sorted(step)] for step in output.logprobs]),
        )
        for [output] in (result.outputs for result in results)
    ]


@torch.no_grad()
def assert_serves_as(twin, folder, tolerance=1e-3, **options):
    results = generated(folder, **options)
    for prompt, (tokens, logprobs) in zip(PROMPTS, results, strict=True):
        wanted = twin.eval()(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        torch.testing.assert_close(logprobs, wanted, atol=tolerance, rtol=0)
    return results


def saved_by_garrison(model, folder, format, filter=lambda layer, name: is_projection(name), **options):
    gq.nn.quantize_(model, format, filter, **options)
    model.save_pretrained(folder)
    return folder


def tokens_of(results):
    return [tokens for tokens, _ in results]


def test_gptq_gives_the_tokens_of_vllms_float_kernels(tmp_path):
    dense, config = saved(tmp_path, random_model(**SIZES).config)
    folder = write_folder(tmp_path / "gptq", as_gptq(dense, is_projection), config | GPTQ)
    twin = twin_of(tmp_path, dense, config)
    assert tokens_of(assert_serves_as(twin, folder)) == tokens_of(generated(tmp_path / "twin", quantization=None))


def test_static_int8_gives_the_tokens_of_vllms_int8_kernels(tmp_path):
    """vLLM's 4-bit kernels need AVX-512. Its int8 ones without VNNI saturate unless the codes are this small."""
    tensors, config = saved(tmp_path, random_model(**SIZES).config)
    for name in list(filter(is_projection, tensors)):
        shape = tensors[name].shape
        fields = {"weight": torch.randint(-31, 32, shape).char(), "weight_scale": (torch.rand(shape[0], 1) + 1) / 256}
        tensors |= in_layer(fields | {"input_scale": torch.tensor([0.25])}, name.removesuffix(".weight"))
    int8 = {"type": "int", "num_bits": 8, "symmetric": True, "dynamic": False}
    method = compressed_config("int-quantized", **int8, strategy="channel") | {"ignore": ["lm_head"]}
    method["config_groups"]["group_0"]["input_activations"] = int8 | {"strategy": "tensor"}
    folder = write_folder(tmp_path / "w8a8", tensors, config | {"quantization_config": method})
    ours = generated(folder, additional_config={"garrison": {"static_activations": True}})
    theirs = generated(folder, quantization=None)
    assert tokens_of(ours) == tokens_of(theirs)
    torch.testing.assert_close([each for _, each in ours], [each for _, each in theirs], atol=1e-3, rtol=0)


@pytest.mark.parametrize("experts_in_parallel", [False, True])
def test_two_workers_serve_nvfp4_whose_global_scales_all_differ(experts_in_parallel, tmp_path):
    dense, config = saved(tmp_path, random_model("Qwen3Moe", **MOE).config)
    tensors, nvfp4 = dict(dense), gq.loads("").format("nvfp4")
    for name in [*filter(is_projection, dense), "lm_head.weight"]:
        w = nvfp4.quantize(dense[name] * (torch.rand(()) + 0.5))
        dense[name] = w.dequantize()
        fields = dict(zip(("weight", "weight_scale", "weight_scale_2"), w.fields.values()), input_scale=torch.ones(()))
        tensors |= in_layer(fields, name.removesuffix(".weight"))
    method = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    folder = write_folder(tmp_path / "nvfp4", tensors, config | method, shards=2)
    twin = twin_of(tmp_path, dense, config)
    assert_serves_as(twin, folder, tensor_parallel_size=2, enable_expert_parallel=experts_in_parallel)


def test_a_saved_model_in_a_users_format_is_recognised_and_compiled(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    model, float5 = (
        random_model("Qwen2Moe", **MOE, shared_expert_intermediate_size=128),
        gq.load(FLOAT5).format("float5"),
    )
    twin = rounded(model, float5, is_projection)
    folder = saved_by_garrison(model, tmp_path / "saved", float5)
    assert_serves_as(twin, folder, quantization=None, enforce_eager=False)
    assert any((tmp_path / "cache/torch_compile_cache").rglob("model"))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Phi3", SIZES),
        ("GPT2", {"vocab_size": 100, "hidden_size": 128, "n_inner": 128, "bos_token_id": 1, "eos_token_id": 2}),
        ("Mixtral", SIZES | {"num_local_experts": 4}),
        ("GptOss", SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
    ids=["fused in the checkpoint", "transposed", "experts under other names", "interleaved experts with biases"],
)
def test_architectures_that_store_their_weights_in_other_ways(name, sizes, tmp_path):
    model = random_model(name, **sizes)
    model.save_pretrained(tmp_path / "floats")
    settings = gq.hf.GarrisonConfig("mxfp4")
    quantized = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats", quantization_config=settings)
    quantized.save_pretrained(tmp_path / "saved")
    assert_serves_as(rounded(model, "mxfp4", is_projection), tmp_path / "saved")


def test_a_tied_embedding_stays_quantized(tmp_path):
    dense, config = saved(tmp_path, random_model(**SIZES, tie_word_embeddings=True).config)
    tensors, mlx = dict(dense), gq.loads("").format("mlx")
    for name in [name for name, tensor in dense.items() if tensor.dim() == 2]:
        w = mlx.quantize(dense[name])
        dense[name] = w.dequantize()
        tensors |= in_layer(w.fields, name.removesuffix(".weight"))
    folder = write_folder(tmp_path / "mlx", tensors, config | {"quantization": {"bits": 4, "group_size": 64}})
    assert_serves_as(twin_of(tmp_path, dense, config), folder)


def test_saved_activations_are_quantized(tmp_path):
    model = random_model(**SIZES, num_hidden_layers=1)
    folder = saved_by_garrison(
        model, tmp_path / "saved", "mxfp4", lambda layer, name: "mlp" in name, activations="mxfp4"
    )
    assert_serves_as(model, folder)


def test_a_float_model_is_quantized_while_it_loads(tmp_path):
    model, float5 = random_model("Qwen3Moe", **MOE), gq.load(FLOAT5).format("float5")
    model.save_pretrained(tmp_path)
    twin = rounded(model, float5, lambda name: is_projection(name) and "layers.1." not in name)
    settings = {"format": "float5", "spec": str(FLOAT5), "skip": ["layers.1"]}
    assert_serves_as(twin, tmp_path, additional_config={"garrison": settings})


@pytest.mark.parametrize(
    ("lost", "options", "message"),
    [
        (None, {"additional_config": {}}, "is in floats, and no format was given"),
        (None, {"load_format": "dummy"}, "cannot use --load-format dummy"),
        (None, {"cpu_offload_gb": 1}, "cannot offload"),
        (
            "model.layers.1.self_attn.k_proj.weight",
            {},
            "20480 of the 24576 elements of 'model.layers.1.self_attn.qkv_proj",
        ),
        ("model.norm.weight", {}, "not initialized from checkpoint.*model.norm.weight"),
    ],
)
def test_refusals(lost, options, message, tmp_path):
    tensors, config = saved(tmp_path, random_model(**SIZES).config)
    tensors.pop(lost, None)
    folder = write_folder(tmp_path / "model", tensors, config)
    with pytest.raises((gq.Error, ValueError), match=message):
        generated(folder, **{"additional_config": {"garrison": {"format": "mxfp4"}}} | options)


def test_an_mlx_model_whose_norms_may_be_shifted_is_refused(tmp_path):
    sizes = MOE | {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 4}
    config = transformers.Qwen3NextConfig(**sizes, architectures=["Qwen3NextForCausalLM"]).to_dict()
    write_folder(tmp_path, {"x": torch.ones(1)}, config | {"quantization": {"bits": 4, "group_size": 64}})
    with pytest.raises(gq.Error, match="MLX may have added 1"):
        generated(tmp_path, kv_cache_memory_bytes=2**28)
