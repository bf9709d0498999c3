"""The manual's commands, and a folder as version 1 stores it. Do not change that sample to make a change pass."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from checkpoints.folders import write_folder
from hf.tiny import SIZES, TOKENS, assert_same_logits, count, random_model, saved, transformers, twin_of
from support.command import ROOT
from support.manual import run_python

import garrison_dsl as gq
import garrison_dsl.hf


@pytest.mark.filterwarnings("ignore:.*are rounded")
def test_the_manual_runs(tmp_path, monkeypatch):
    pytest.importorskip("peft")

    class Tokenizer:
        def __call__(self, text, **options):
            return SimpleNamespace(input_ids=TOKENS)

        def save_pretrained(self, folder):
            pass

    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    original = random_model()
    original.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: Tokenizer())
    loaded = run_python(ROOT / "docs/transformers.md")["loaded"]
    assert count(loaded, gq.nn.QuantLinear) == 14
    assert loaded(TOKENS, labels=TOKENS).loss < original(TOKENS, labels=TOKENS).loss - 0.02


def test_a_folder_of_version_1_loads(tmp_path):
    dense, config = saved(tmp_path, transformers.LlamaConfig(**SIZES))
    name, codes = "model.layers.1.mlp.up_proj.weight", torch.randint(-9, 9, (64, 64), dtype=torch.int8)
    files = ['use "1.gq"\nformat mine[n, k] { q: code[k, n]; s: float32; decode q * s }', "type code = int8"]
    record = {"name": "mine", "files": files}
    marker = torch.tensor(list(json.dumps({"format": record}).encode()), dtype=torch.uint8)
    tensors = dense | {name: marker, f"{name}.q": codes, f"{name}.s": torch.tensor(0.125)}
    stored = {"quant_method": "garrison", "version": 1, "formats": {"mine": record}}
    stored["weights"] = {name: {"format": "mine", "shape": [64, 64]}}
    folder = write_folder(tmp_path / "stored", tensors, config | {"quantization_config": stored})
    twin = twin_of(tmp_path, dense | {name: codes.T / 8}, config)
    for load in (transformers.AutoModelForCausalLM.from_pretrained, gq.checkpoints.load_model):
        assert_same_logits(load(folder), twin)
    stored["weights"] = {f"other.{name}": stored["weights"][name]}
    write_folder(
        folder, {f"other.{key}": each for key, each in tensors.items()}, config | {"quantization_config": stored}
    )
    with pytest.raises(gq.Error, match="has no place for 'other.model"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
