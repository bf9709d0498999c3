import pytest
import torch
from support.values import assert_same

import garrison_dsl as gq
from garrison_dsl import checkpoints

ao = pytest.importorskip("torchao.quantization")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
nf = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")

SHAPES = [(144, 160), (2, 128, 64), (2, 100, 96)]


def float8(*shape, granularity=None, dtype=torch.float8_e4m3fn):
    return ao.Float8Tensor.from_hp(torch.randn(shape).bfloat16(), dtype, granularity or ao.PerRow())


def assert_converts(tensor):
    converted = checkpoints.convert(tensor)
    assert_same(converted.dequantize(), tensor.dequantize(torch.float32))
    assert converted.fields["q"].data_ptr() == tensor.qdata.data_ptr()
    return converted


@pytest.mark.parametrize("shape", [(1, 64), *SHAPES])
def test_float8_per_row(shape):
    assert assert_converts(float8(*shape)).format == gq.loads("").format("std.scaled.fp8_row")


def test_other_float8_tensors():
    assert_converts(float8(2, 16, 64, granularity=ao.PerTensor()))
    assert_converts(float8(256, 256, granularity=ao.PerBlock([128, 128])))
    assert_converts(float8(16, 64, dtype=torch.float8_e5m2))
    transposed = float8(64, 64).t()
    assert_same(checkpoints.convert(transposed).dequantize(), transposed.dequantize(torch.float32))


def test_float8_as_activation_and_weight():
    kernel = gq.loads("""
    use std.scaled
    kernel linear(x: fp8_row[M, K], w: fp8_row[N, K]) -> y: float32[M, N] { y[m, n] = sum[k](x[m, k] * w[n, k]) }
    """).kernel()
    x, w = float8(5, 128), float8(32, 128)
    expected = x.dequantize(torch.float32) @ w.dequantize(torch.float32).T
    torch.testing.assert_close(kernel(checkpoints.convert(x), checkpoints.convert(w)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize(
    "element", [torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e5m2, "fp6_e2m3", "fp6_e3m2"]
)
def test_mx(element, swizzled):
    for shape in SHAPES:
        assert_converts(mx.MXTensor.to_mx(torch.randn(shape), element, 32, is_swizzled_scales=swizzled))


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("scale", [None, torch.tensor(0.0013)])
def test_nvfp4(scale, swizzled):
    for shape in SHAPES:
        assert_converts(
            nv.NVFP4Tensor.to_nvfp4(torch.randn(shape), per_tensor_scale=scale, is_swizzled_scales=swizzled)
        )


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 6e-4), (torch.bfloat16, 2**-7)])
def test_nf4_differs_only_by_torchaos_rounding_of_the_table(dtype, tolerance):
    tensor = nf.to_nf4(torch.randn(128, 256).to(dtype))
    converted = checkpoints.convert(tensor)
    torch.testing.assert_close(converted.dequantize(), tensor.get_original_weight().float(), atol=0, rtol=tolerance)
    assert converted.fields["q"].data_ptr() == tensor.quantized_data.data_ptr()
    layer = torch.nn.Linear(256, 128, bias=False)
    layer.weight = torch.nn.Parameter(tensor, requires_grad=False)
    assert_same(checkpoints.convert(layer).weight.dequantize(), converted.dequantize())


def test_a_models_quantized_layers_are_replaced():
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
    ao.quantize_(model, ao.Float8WeightOnlyConfig(), lambda module, name: name == "0")
    x = torch.randn(3, 64)
    expected = model(x)
    assert checkpoints.convert(model) is model
    assert [type(layer).__name__ for layer in model] == ["QuantLinear", "ReLU", "Linear"]
    torch.testing.assert_close(model(x), expected)


@torch.no_grad()
def test_torchs_own_encoder_calls_its_converted_layers_at_inference():
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1), torch.randn(1, 3, 64)
    linear = model.layers[0].linear1
    linear.weight = torch.nn.Parameter(nf.to_nf4(linear.weight, 64, 64), requires_grad=False)
    checkpoints.convert(model)
    padding = {"src_key_padding_mask": torch.tensor([[False, False, True]])}
    torch.testing.assert_close(model.eval()(x, **padding)[:, :2], model.train()(x, **padding)[:, :2])


def test_a_refusal_leaves_the_model_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
    ao.quantize_(model[0], ao.Float8WeightOnlyConfig())
    ao.quantize_(model[1], ao.Int8WeightOnlyConfig())
    with pytest.raises(gq.Error, match="in '1': cannot convert a value of type Int8Tensor"):
        checkpoints.convert(model)
    assert type(model[0]) is torch.nn.Linear


def test_what_cannot_be_converted():
    with pytest.raises(gq.Error, match=r"weight\.t\(\)"):
        checkpoints.convert(mx.MXTensor.to_mx(torch.randn(64, 64), torch.float8_e4m3fn, 32).t())
    with pytest.raises(gq.Error, match="type Tensor"):
        checkpoints.convert(torch.ones(2, 2))
    with pytest.raises(gq.Error, match="no linear layer that"):
        checkpoints.convert(torch.nn.Linear(2, 2))


def test_a_layer_with_its_own_forward_is_refused_and_kept():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = torch.nn.Sequential(Doubled(64, 16))
    model[0].weight = torch.nn.Parameter(float8(16, 64), requires_grad=False)
    with pytest.raises(gq.Error, match="Doubled has a forward of its own"):
        checkpoints.convert(model)
    assert type(model[0]) is Doubled
