import copy
import runpy
from types import SimpleNamespace

import pytest
import torch
from support.checking import GPU
from support.command import ROOT
from support.manual import run_python

import garrison_dsl as gq

PAGE = ROOT / "docs/torch.md"
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}
ON_DEVICES = pytest.mark.parametrize("place", ["cpu", GPU])


def example(name):
    pytest.importorskip("transformers")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / name)))


def tiny_model(device, **sizes):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, **sizes}
    config = transformers.LlamaConfig(**{"vocab_size": 96, "eos_token_id": None, **sizes})
    return transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).eval()


@ON_DEVICES
def test_a_quantized_model_generates_and_keeps_its_perplexity(device):
    generate, original, tokens = example("generate.py"), tiny_model(device), torch.randint(96, (1, 12), device=device)
    model = generate.quantized(original, "std.bnb.bnb4")
    assert generate.megabytes(model) < 0.4 * generate.megabytes(original)
    assert generate.perplexity(model, tokens) == pytest.approx(generate.perplexity(original, tokens), rel=0.05)
    assert generate.continuation(model, tokens, 3).shape == (3,)


@ON_DEVICES
def test_a_qlora_step_has_the_gradients_of_the_dequantized_model(device):
    pytest.importorskip("transformers", "5.19")
    pytest.importorskip("peft")
    qlora, model = example("qlora.py"), tiny_model(device)
    gq.nn.quantize_(model, "nf4", lambda layer, name: name != "lm_head")
    model = qlora.with_adapters(model, 4)
    before, after, distance = qlora.step(model, torch.randint(96, (1, 12), device=device))
    assert after < before and 0 < distance < 0.03


@ON_DEVICES
def test_logits_are_the_dequantized_twins_eagerly_compiled_and_in_a_graph(device):
    """On a GPU the architecture is SmolLM2-135M's. The bound is twice what bfloat16 costs the twin itself."""
    sizes = SMOLLM2 if device == "cuda" else {}
    model, tokens = tiny_model(device, **sizes), torch.randint(96, (2, 12), device=device)
    twin, mask = copy.deepcopy(model), torch.ones(2, 1, 12, 12, dtype=torch.bool, device=device).tril()
    gq.nn.quantize_(model.requires_grad_(False), "std.bnb.bnb4", lambda layer, name: name != "lm_head")
    twin.requires_grad_(False).float()
    for name, layer in model.named_modules():
        if isinstance(layer, gq.nn.QuantLinear):
            twin.get_submodule(name).weight.copy_(layer.weight.dequantize())

    def logits(each):
        return each(tokens, attention_mask=mask, use_cache=False).logits.float()

    exact = logits(twin)
    allowed = 2 * (logits(twin.bfloat16()) - exact).abs().max()
    assert allowed < 0.2 * exact.abs().max()
    gq.nn.warmup(model, [tokens.numel()])
    eager = logits(model)
    assert (eager - exact).abs().max() < allowed
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = logits(model)
        graph.replay()
        assert (replayed - exact).abs().max() < allowed
    for layer in model.model.layers:
        layer.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert (logits(model) - exact).abs().max() < allowed


def test_the_model_benchmark_times_every_step(capsys):
    pytest.importorskip("bitsandbytes")
    speed = example("model_speed.py")
    shape = speed.Shape(layers=1, width=128, hidden=128, heads=2, key_heads=1, words=96, context=8, tokens=12)
    speed.report(shape, ["bf16", "Garrison NF4", "bitsandbytes NF4"], torch.device("cpu"))
    rows = [line.split("|")[2:-1] for line in capsys.readouterr().out.splitlines() if "NF4" in line]
    assert len(rows) == 4 and all(float(row[0]) > 0 for row in rows)


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y = run_python(PAGE)["y"]
    assert y.isfinite().all() and y.any()


def test_every_public_name_is_documented():
    page = PAGE.read_text(encoding="utf-8")
    assert [name for name in gq.nn.__all__ if f"`{getattr(gq.nn, name).__name__}(" not in page] == []
