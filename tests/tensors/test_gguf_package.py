import pytest
import torch
from support.values import assert_same, format_of, normal

from garrison_dsl.tensors import random_quantized

gguf = pytest.importorskip("gguf")

ENCODED = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
OTHERS = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "tq2_0", "gguf_mxfp4"]


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.removeprefix("gguf_").upper()]


@pytest.mark.parametrize("name", ENCODED + OTHERS)
def test_dequantize_matches(name):
    tensor = random_quantized(format_of(name)._ir, (12, 768), seed=1)
    expected = gguf.quants.dequantize(tensor.fields["blocks"].flatten(1).numpy(), gguf_type(name))
    assert_same(tensor.dequantize(), torch.from_numpy(expected))
    assert len(set(expected.flatten().tolist())) > 15


@pytest.mark.parametrize("name", ENCODED)
def test_quantize_gives_the_same_bytes(name):
    weight = normal(24, 256) * normal(24, 1, seed=1).exp()
    weight[5] = weight[5].abs()
    expected = torch.from_numpy(gguf.quants.quantize(weight.numpy(), gguf_type(name)))
    assert torch.equal(format_of(name).quantize(weight).fields["blocks"].flatten(1), expected)


def test_a_tie_in_q8_0_goes_away_from_zero():
    weight = torch.tensor([[127, 0.5, 2.5, -2.5, *[0] * 28]])
    assert format_of("q8_0").quantize(weight).dequantize()[0, :4].tolist() == [127, 1, 3, -3]
    assert gguf.quants.quantize(weight.numpy(), gguf_type("q8_0"))[0, 2:6].tolist() == [127, 1, 3, 253]
