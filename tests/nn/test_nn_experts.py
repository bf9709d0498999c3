import pytest
import torch
from support.checking import GPU

import garrison_dsl as gq

E, N, K = 4, 64, 128
IDS = [[1, -1], [-1, -1], [3, 1]]


def make(device="cpu"):
    w = gq.loads("").format("std.mx.mxfp4").quantize(torch.randn(E, N, K, device=device) / K**0.5)
    return gq.nn.QuantExperts(w, torch.randn(E, N, device=device))


@pytest.mark.parametrize("place", ["cpu", "sm90", GPU])
@pytest.mark.parametrize("leading", [(3,), (3, 2)], ids=["a row for each token", "a row for each slot"])
def test_values_and_gradients_match_the_dequantized_experts(device, leading):
    layer, ids = make(device), torch.tensor(IDS, device=device)
    x = torch.randn(*leading, K, dtype=torch.bfloat16, device=device, requires_grad=True)
    y, w = layer(x, ids), layer.weight.dequantize().to(device)
    wanted = ((w[ids] * x.view(3, -1, 1, K)).sum(-1) + layer.bias[ids]) * (ids >= 0)[..., None]
    assert not y[ids < 0].any()
    dy = torch.randn_like(y)
    for pair in zip(*((each, *torch.autograd.grad(each, (x, layer.bias), dy)) for each in (y, wanted))):
        torch.testing.assert_close(*pair, rtol=0.02, atol=0.03, check_dtype=False)


@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_any_leading_axes(leading):
    x = torch.randn(*leading, K, dtype=torch.bfloat16, requires_grad=True)
    y = make()(x, torch.randint(E, (*leading, 2))).mul_(2)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((*leading, 2, N), x.shape)


def test_an_id_too_large_for_int32_is_no_expert():
    y = make()(torch.ones(1, K, dtype=torch.bfloat16), torch.tensor([[1, 2**32 + 1, -(2**32), E]]))
    assert y.any(-1).tolist() == [[True, False, False, False]]


def test_experts_compile_and_warm_up():
    layer = make()
    gq.nn.warmup(layer, 3, dtype=torch.bfloat16, backward=True, experts_per_token=2)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 7):
        x, ids = torch.randn(tokens, K, dtype=torch.bfloat16, requires_grad=True), torch.randint(-1, E, (tokens, 2))
        outputs = compiled(x, ids), layer(x, ids)
        for pair in zip(*((y, *torch.autograd.grad(y.sum(), (x, layer.bias))) for y in outputs)):
            assert torch.equal(*pair)


def test_mistakes_are_named():
    layer, x = make(), torch.zeros(3, K)
    with pytest.raises(gq.Error, match="ids cannot be float32"):
        layer(x, torch.zeros(3, 2))
    with pytest.raises(gq.Error, match="does not go with the ids"):
        layer(x, torch.zeros(4, 2, dtype=torch.int32))
    with pytest.raises(gq.Error, match="experts_per_token"):
        gq.nn.warmup(layer, [1])
