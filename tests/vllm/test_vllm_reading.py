"""The plug-in's settings, and the tensors that it hands to vLLM, without vLLM."""

import pytest
import torch
from checkpoints.folders import LAYER, in_layer, write_folder

import garrison_dsl as gq
from garrison_dsl.vllm.options import Options
from garrison_dsl.vllm.reading import float_view


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("nf4", "give an object"),
        ({"fromat": "nf4"}, "no setting 'fromat'"),
        ({"format": 4}, "give a string"),
        ({"format": "nf4", "skip": "lm_head"}, "a list of names"),
        ({"format": "nf4", "skip": [1]}, "a list of names"),
        ({"static_activations": "no"}, "true or false"),
        ({"activations": "fp8_row"}, "give 'format' too"),
        ({"format": "nf5"}, "nf5"),
        ({"format": "nf4", "spec": "absent.gq"}, "absent.gq"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(gq.Error, match=message):
        Options.parse(settings)


def test_skip_matches_whole_parts_of_names():
    layers = ["model.layers.1.mlp.down_proj", "model.layers.10.mlp.down_proj", "model.layers.10.self_attn.qkv_proj"]
    assert Options(skip=("layers.1", "*.qkv_proj")).skipped(layers) == {layers[0], layers[2]}
    with pytest.raises(gq.Error, match="'q_proj', which names no layer"):
        Options(skip=("q_proj",)).skipped(layers)


def test_a_static_scale_is_used_only_when_asked_for(tmp_path):
    fields = {"weight": torch.ones(4, 8).to(torch.float8_e4m3fn), "weight_scale": torch.ones(()), "bias": torch.ones(4)}
    tensors = in_layer(fields | {"input_scale": torch.tensor(0.5)})
    write_folder(tmp_path, tensors, {"quantization_config": {"quant_method": "fp8"}})

    def view(**settings):
        return dict(float_view(str(tmp_path), Options.parse(settings), "llama", torch.bfloat16, None))

    assert list(view()) == [f"{LAYER}.bias", f"{LAYER}.weight"]
    assert view()[f"{LAYER}.weight"].owner.activations is None
    source = view(static_activations=True)[f"{LAYER}.weight"].owner
    assert (source.activations, source.input_scale) == (gq.loads("").format("unscaled(float8_e4m3fn)"), 0.5)
    with pytest.raises(gq.Error, match="is quantized already"):
        view(format="nf4")
