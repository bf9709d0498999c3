from types import SimpleNamespace

import pytest
import torch
from support.checking import GPU

import garrison_dsl as gq
from garrison_dsl.nn import warming
from garrison_dsl.runtime.kernel import PreparedKernel

NF4 = "std.bnb.bnb4"


def test_quantize_follows_the_filter_and_keeps_shared_layers_shared():
    shared = torch.nn.Linear(128, 64)
    model = torch.nn.ModuleDict({"a": shared, "b": torch.nn.Sequential(shared), "head": torch.nn.Linear(128, 64)})
    model["attention"] = torch.nn.MultiheadAttention(64, 2)
    gq.nn.quantize_(model.eval().requires_grad_(False), NF4, lambda layer, name: name != "head")
    assert isinstance(model["a"], gq.nn.QuantLinear) and model["a"] is model["b"][0]
    assert not model["a"].training and not model["a"].bias.requires_grad
    assert type(model["head"]) is torch.nn.Linear and isinstance(model["attention"].out_proj, torch.nn.Linear)


def test_a_layer_that_does_not_fit_is_named_and_nothing_changes():
    spec = gq.loads("format f[n, k] { q: int8[n, k]\n s: float32[n, k // (K // 64)]\n decode q * s }")
    model = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.Linear(32, 64))
    with pytest.raises(gq.Error, match="cannot quantize '1'"):
        gq.nn.quantize_(model, spec.format("f"))
    assert type(model[0]) is torch.nn.Linear


@pytest.mark.parametrize("place", ["cpu", "sm90", GPU])
def test_after_warmup_a_call_plans_nothing(device, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(128, 64, device=device))
    gq.nn.quantize_(model, NF4)
    with torch.autocast(device, torch.bfloat16):
        gq.nn.warmup(model, [1, 6], backward=True)
    monkeypatch.delattr(PreparedKernel, "_plan")
    for rows in (1, 6):
        x = torch.randn(rows, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        model(x).sum().backward()
        assert x.grad.any()


def test_warmup_builds_each_missing_program_once_in_one_batch(monkeypatch):
    model, batches = torch.nn.ModuleList(torch.nn.Linear(128, size) for size in (64, 64, 128)), []
    gq.nn.quantize_(model, NF4)
    monkeypatch.setattr(warming, "backend_of", lambda _: SimpleNamespace(is_built=lambda program, target: False))
    monkeypatch.setattr(warming, "build_all", lambda programs, target: batches.append(programs))
    monkeypatch.setattr(warming, "warmup_kernels", list)
    gq.nn.warmup(model, [1, 1], backward=True)
    assert [len(batch) for batch in batches] == [4]


def test_callbacks_run_once_each_in_order():
    seen = []
    gq.nn.warmup_kernels(lambda number=number: seen.append(number) for number in range(3))
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gq.nn.quantize_(torch.nn.Linear(64, 64), NF4), "from_float"),
        (lambda: gq.nn.quantize_(torch.nn.ReLU(), NF4), "no torch.nn.Linear"),
        (lambda: gq.nn.warmup(torch.nn.ReLU(), [1]), "no quantized layer"),
        (lambda: gq.nn.warmup(torch.nn.ReLU(), [-1]), r"rows=\[-1\]"),
        (lambda: gq.nn.warmup_kernels([3]), "a callback cannot be"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(gq.Error, match=message):
        mistake()


@torch.no_grad()
def test_torchs_own_encoder_calls_its_quantized_layers_at_inference():
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1), torch.randn(1, 3, 64)
    gq.nn.quantize_(model, NF4)
    padding = {"src_key_padding_mask": torch.tensor([[False, False, True]])}
    torch.testing.assert_close(model.eval()(x, **padding)[:, :2], model.train()(x, **padding)[:, :2])


def test_an_encoder_that_the_filter_leaves_alone_stays_fused():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1)
    gq.nn.quantize_(torch.nn.Sequential(encoder, torch.nn.Linear(64, 64)), NF4, lambda _, name: name == "1")
    assert encoder.use_nested_tensor and encoder.layers[0].activation_relu_or_gelu


def test_a_filter_that_is_no_function():
    with pytest.raises(gq.Error, match="the filter cannot be"):
        gq.nn.quantize_(torch.nn.Sequential(torch.nn.Linear(64, 64)), NF4, ["0"])


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_is_refused_with_nothing_changed(value):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
    model[1].weight.data[3, 5] = value
    with pytest.raises(gq.Error, match=rf"Linear\(in_features=64, out_features=8.*is {value} at \[3, 5\]"):
        gq.nn.QuantLinear.from_float(model[1], "std.gguf.q8_0")
    with pytest.raises(gq.Error, match="cannot quantize '1'"):
        gq.nn.quantize_(model, "std.gguf.q8_0")
    assert type(model[0]) is torch.nn.Linear
