"""Tiny random models, as transformers builds and saves them."""

import copy
import json

import pytest
import torch
from checkpoints.folders import in_layer, random_gptq, write_folder
from safetensors.torch import load_file

import garrison_dsl as gq

transformers = pytest.importorskip("transformers", "5.19")

# Every projection is 64 by 64, so that few kernels are compiled.
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4}
GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}
TOKENS = torch.tensor([[3, 14, 15, 9, 26], [5, 35, 8, 9, 7]])


def saved(folder, config):
    """A random model's tensors and config, as transformers writes them."""
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "random")
    tensors = load_file(folder / "random/model.safetensors")
    tensors |= {name: torch.randn_like(tensor) / 8 for name, tensor in tensors.items() if name.endswith("bias")}
    return tensors, json.loads((folder / "random/config.json").read_text())


def as_gptq(dense, chosen, transposed=False):
    """Gives the chosen layers random codes, and `dense` their values."""
    tensors = dict(dense)
    for name in [name for name in dense if name.endswith(".weight") and chosen(name)]:
        shape = tensors.pop(name).shape
        fields, values = random_gptq(*(shape[::-1] if transposed else shape))
        dense[name] = values.t() if transposed else values
        tensors |= in_layer(fields, name.removesuffix(".weight"))
    return tensors


def twin_of(folder, dense, config):
    return transformers.AutoModelForCausalLM.from_pretrained(write_folder(folder / "twin", dense, config))


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@torch.no_grad()
def assert_same_logits(model, twin):
    torch.testing.assert_close(model(TOKENS).logits, twin(TOKENS).logits, atol=1e-4, rtol=1e-4)


def random_model(name="Llama", **changes):
    config = getattr(transformers, f"{name}Config")(**SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or ".experts." in name:  # or the experts would hardly show in the logits
            parameter.data.normal_(std=0.1)
    return model


def rounded(model, format, chosen):
    """A float copy in which the chosen weights have the values that the format gives them."""
    twin, format = copy.deepcopy(model), gq.loads("").format(format) if isinstance(format, str) else format
    for name, weight in twin.named_parameters():
        if weight.dim() > 1 and not name.endswith("bias") and chosen(name):
            owner = twin.get_submodule(name.rpartition(".")[0])
            flipped = getattr(owner, "is_transposed", False) or type(owner).__name__ == "Conv1D"
            view = weight.data.mT if flipped else weight.data
            view.copy_(format.quantize(view).dequantize())
    return twin


def is_projection(name):
    return "_proj" in name or ".c_" in name


@torch.no_grad()
def assert_reloads(model, tmp_path, **options):
    """Both loaders give back the layers and the very logits of what `save_pretrained` wrote."""
    folder = tmp_path / "saved"
    model.save_pretrained(folder, **options)
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    for each in (loaded, gq.checkpoints.load_model(folder)):
        assert each.get_memory_footprint() == model.get_memory_footprint()
        assert torch.equal(each(TOKENS).logits, model(TOKENS).logits)
    return loaded
