import pytest
from support import golden
from support.values import assert_same, raw_bytes

from garrison_dsl.tensors.slots import Slots


def test_every_file_is_listed():
    assert sorted(path.stem for path in golden.folder().glob("*.safetensors")) == sorted(golden.NAMES)


@pytest.mark.parametrize("name", golden.NAMES)
def test_dequantizes_exactly(name):
    file = golden.load(name)
    assert_same(file.tensor.dequantize().to(file.exact).float(), file.expected)


@pytest.mark.parametrize("name", golden.NAMES)
def test_packing_gives_back_the_librarys_bytes(name):
    tensor = golden.load(name).tensor
    packed = Slots.unpacked(tensor.format._ir, tensor.shape, tensor.fields, tensor.device).packed()
    for field, stored in tensor.fields.items():
        assert (packed[field].dtype, packed[field].shape) == (stored.dtype, stored.shape)
        assert raw_bytes(packed[field]) == raw_bytes(stored)


@pytest.mark.parametrize(
    "name", ["bnb_nf4", "bnb_nf4_straddle", "bnb_fp4", "torchao_mxfp4", "torchao_mxfp6_e2m3", "torchao_mxfp8_swizzled"]
)
def test_quantizing_a_librarys_values_keeps_them(name):
    file = golden.load(name)
    assert_same(file.tensor.format.quantize(file.expected).dequantize(), file.expected)
