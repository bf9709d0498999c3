import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from support.checking import GPU
from support.command import ROOT

import garrison_dsl as gq

PAGE = ROOT / "docs/torch.md"
ON_DEVICES = pytest.mark.parametrize("place", ["cpu", GPU])


def example(name):
    pytest.importorskip("transformers")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / name)))


def tiny_model(device):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, eos_token_id=None, **sizes)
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
    qlora, model = example("qlora.py"), tiny_model(device)
    qlora.add_adapters(model, 4)
    before, after, distance = qlora.step(model, torch.randint(96, (1, 12), device=device))
    assert after < before and 0 < distance < 0.03


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)), scope)
    assert scope["y"].isfinite().all() and scope["y"].any()


def test_every_public_name_is_documented():
    page = PAGE.read_text(encoding="utf-8")
    assert [name for name in gq.nn.__all__ if f"`{getattr(gq.nn, name).__name__}(" not in page] == []
