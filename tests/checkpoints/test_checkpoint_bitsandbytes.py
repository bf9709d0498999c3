import pytest
import torch
from checkpoints.folders import LAYER, in_layer, write_folder

import garrison_dsl as gq
from garrison_dsl import checkpoints

bnb = pytest.importorskip("bitsandbytes")


def quantized_layer(**options):
    """A layer, and the library's values for its weight."""
    layer = bnb.nn.Linear4bit(256, 96, **options).to("cpu")
    return layer, bnb.functional.dequantize_4bit(layer.weight.data.view(torch.uint8), layer.weight.quant_state)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("table", ["nf4", "fp4"])
def test_live_and_saved_weights(table, nested, storage, tmp_path):
    layer, expected = quantized_layer(quant_type=table, compress_statistics=nested, quant_storage=storage)
    live = checkpoints.convert(layer.weight)
    assert live.fields["q"].data_ptr() == layer.weight.data_ptr()
    write_folder(tmp_path, in_layer(layer.state_dict()), {"quantization_config": {"quant_method": "bitsandbytes"}})
    saved = checkpoints.read(tmp_path)
    assert saved.keys() == {f"{LAYER}.weight", f"{LAYER}.bias"}
    for tensor in (live, saved[f"{LAYER}.weight"]):
        torch.testing.assert_close(tensor.dequantize(), expected, atol=0, rtol=1e-6)


def test_a_layer_keeps_its_bias():
    layer, weight = quantized_layer(quant_type="nf4")
    x = torch.randn(3, 256)
    torch.testing.assert_close(checkpoints.convert(layer)(x), x @ weight.T + layer.bias)


def test_a_weight_that_the_library_repacked_for_the_cpu():
    layer, expected = quantized_layer(quant_type="nf4")
    weight = layer.weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    # The library rounds its scales to bfloat16 on the way.
    torch.testing.assert_close(checkpoints.convert(weight).dequantize(), expected, atol=0, rtol=2**-8)


def test_layers_that_are_refused():
    with pytest.raises(gq.Error, match="not quantized yet"):
        checkpoints.convert(bnb.nn.Linear4bit(64, 8))
    with pytest.raises(gq.Error, match="Int8Params"):
        checkpoints.convert(bnb.nn.Linear8bitLt(64, 8))
