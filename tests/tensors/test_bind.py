import pytest
import torch
from support.values import assert_same, format_of, kernel_of, normal

from garrison_dsl.errors import Error
from garrison_dsl.tensors import bind_arguments

GROUPS = "format f[n, k] { q: int4[n, k]; s: float16[n, k // 32]; decode q * s }"
Q, S = torch.zeros(64, 128, dtype=torch.uint8), torch.ones(64, 8, dtype=torch.float16)

KERNEL = """kernel f(x: float16[M, K], w: mxfp4[2 * N, K], o: int32[E + 1], alpha: float32) -> y: float16[M, N] {
  y[m, n] = alpha * sum[k](x[m, k] * w[2 * n, k]) + segment(o, m)
}"""


@pytest.fixture(scope="module")
def kernel():
    return kernel_of(KERNEL)


@pytest.fixture(scope="module")
def call():
    weight = format_of("mx(float4_e2m1fn, 32)").quantize(normal(6, 64))
    return {"x": torch.zeros(5, 64).half(), "w": weight, "o": torch.zeros(3, dtype=torch.int32), "alpha": 2}


def test_merged_split_and_aliased_tensors_bind_without_a_copy():
    format = format_of("mxfp4")
    original = format.quantize(normal(6, 64))
    q, s = original.fields["q"], original.fields["s"]
    fields = {"s": s.view(torch.uint8).reshape(12, 1), "q": q.reshape(1, 6, 2, 16).view(torch.float4_e2m1fn_x2)}
    tensor = format.bind(fields, torch.Size([6, 64]))
    assert [field.data_ptr() for field in tensor.fields.values()] == [q.data_ptr(), s.data_ptr()]
    assert repr(tensor) == "QuantizedTensor(mxfp4[6, 64] on cpu; q: uint8[6, 32], s: float8_e8m0fnu[6, 2])"
    assert (tensor.nbytes, tensor.to("meta").device.type) == (6 * 34, "meta")
    assert_same(tensor.dequantize(), original.dequantize())


def test_a_strided_tensor_is_made_dense():
    scales = normal(8, 64).half().T
    field = format_of("f", GROUPS).bind({"q": Q, "s": scales}, (64, 256)).fields["s"]
    assert field.is_contiguous() and torch.equal(field, scales)


def test_a_bound_clamps_its_field():
    text = "format f[n, k] { q: uint8[n, k]; g: int32[k] < 2; s: float32[g]; decode q * s }"
    fields = {"q": torch.ones(1, 3).byte(), "g": torch.tensor([-4, 1, 9]).int(), "s": torch.tensor([2.0, 3.0])}
    assert format_of("f", text).bind(fields, (1, 3)).dequantize().tolist() == [[2, 3, 3]]


def test_a_transposed_field_points_at_its_declaration():
    with pytest.raises(Error) as caught:
        format_of("f", GROUPS).bind({"q": Q, "s": S.T}, (64, 256), name="w")
    (fault,) = caught.value.diagnostics
    assert fault.message == "'w.s' must be float16[64, 8] for N = 64, K = 256, but the tensor is float16[8, 64]"
    assert fault.fix == "transpose the tensor, or declare s: float16[k // 32, n]"
    assert fault.span.line_text[fault.span.column - 1 :].startswith("s: float16")


@pytest.mark.parametrize(
    ("fields", "shape", "message"),
    [
        ({"q": Q}, (64, 256), "no tensor was given for 's'"),
        ({"q": Q, "s": S, "z": S}, (64, 256), "there is no field 'z'"),
        ({"q": Q, "s": S.float()}, (64, 256), "give a tensor of dtype float16"),
        ({"q": Q, "s": 1.0}, (64, 256), "give a dense torch.Tensor"),
        ({"q": Q, "s": S.to("meta")}, (64, 256), "'q' is on cpu, but 's' is on meta"),
        ({"q": Q, "s": S}, (64, 512), r"(?s)'q' must be uint8\[64, 256\].*'s' must be float16\[64, 16\]"),
        ({"q": Q, "s": S}, (64, 2.5), "not a sequence of integers"),
        ({"q": Q, "s": S}, (64, -1), "negative"),
        ([Q, S], (64, 256), "must be a dict"),
    ],
)
def test_fields_that_do_not_bind(fields, shape, message):
    with pytest.raises(Error, match=message):
        format_of("f", GROUPS).bind(fields, shape)


def test_sizes_are_solved_by_position_and_name(kernel, call):
    bound = bind_arguments(kernel, [call["x"], call["w"]], {"alpha": 2, "o": call["o"]})
    assert bound.sizes == {"M": 5, "K": 64, "N": 3, "E": 2}
    assert list(bound.values) == ["x", "w", "o", "alpha"] and bound.values["alpha"] == 2.0


def test_skipped_arguments_fix_their_sizes(kernel, call):
    rest = [call["x"], call["o"], torch.tensor(1.0)]
    assert bind_arguments(kernel, rest, {}, {"N": 3, "K": 64}, {"w": (6, 64)}).sizes["M"] == 5
    with pytest.raises(Error, match="must have 32, as K = 32 from the arguments given earlier"):
        bind_arguments(kernel, rest, {}, {"N": 3, "K": 32}, {"w": (6, 64)})
    with pytest.raises(Error, match="'w' of 'f' was already given"):
        bind_arguments(kernel, rest, {"w": call["w"]}, {"N": 3, "K": 64}, {"w": (6, 64)})


def test_a_packed_size_comes_from_another_argument_or_fills_its_bytes():
    text = "kernel f(w: int3[N, K], x: {}[M, K]) -> y: float32[M, N] {{ y[m, n] = sum[k](x[m, k] * w[n, k]) }}"
    plain, packed, w = kernel_of(text.format("int8")), kernel_of(text.format("uint4")), torch.zeros(2, 4).byte()
    assert bind_arguments(plain, [w, torch.zeros(1, 9).char()], {}).sizes["K"] == 9
    assert bind_arguments(packed, [w, torch.zeros(1, 5).byte()], {}).sizes["K"] == 10
    with pytest.raises(Error, match="axis 1 of 'w' has size 4 bytes, but it must have 5 bytes, as K = 11 from 'x'"):
        bind_arguments(plain, [w, torch.zeros(1, 11).char()], {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"x": torch.zeros(5, 64)}, r"'x' must be float16\[M, K\], but it is float32\[5, 64\]"),
        (lambda: {"x": torch.zeros(64).half()}, "give a tensor of rank 2"),
        (lambda: {"x": torch.zeros(5, 32).half()}, "axis 1 of 'w' has size 64, but it must have 32, as K = 32 from"),
        (lambda: {"x": torch.zeros(5, 64).half().to("meta")}, "'x' is on meta, but 'w' is on cpu"),
        (lambda: {"w": normal(6, 64)}, "give a quantized tensor"),
        (lambda: {"w": format_of("mxfp8").quantize(normal(6, 64))}, r"but it is mxfp8\[6, 64\]"),
        (lambda: {"w": format_of("mxfp4").quantize(normal(7, 64))}, r"2 \* N is for no value of N"),
        (lambda: {"o": torch.zeros(0).int()}, r"E \+ 1 is for no value of E"),
        (lambda: {"alpha": "2"}, "give a number or a tensor of dtype float32"),
        (lambda: {"beta": 1}, "has no argument 'beta'"),
    ],
)
def test_arguments_that_do_not_bind(kernel, call, change, message):
    with pytest.raises(Error, match=message):
        bind_arguments(kernel, [], call | change())


def test_wrong_counts_of_arguments(kernel, call):
    with pytest.raises(Error, match="it takes 4, but got 5"):
        bind_arguments(kernel, [*call.values(), 1], {})
    with pytest.raises(Error, match="(?s)'o' of 'f' is missing.*'alpha' of 'f' is missing"):
        bind_arguments(kernel, [call["x"], call["w"]], {})
