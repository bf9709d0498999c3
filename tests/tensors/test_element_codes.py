import math

import pytest
import torch
from support.values import assert_same, normal

from garrison_dsl.ir.types import BUILTIN_TYPES, FLOAT_TYPES, FloatType, TableType, all_values
from garrison_dsl.tensors import torch_dtype
from garrison_dsl.tensors.codes import round_to_codes, values_of

FLOAT8 = [name for name in FLOAT_TYPES if name.startswith("float8")]
SMALL = [each for each in FLOAT_TYPES.values() if each.bits <= 8] + [
    FloatType(1, 0, 0, "finite"),
    FloatType(3, 0, 3, "ieee"),
    FloatType(2, 2, 1, "fnuz"),
    FloatType(1, 6, -2, "fn"),
]


def rounded(values, element, dtype=torch.float32):
    element = BUILTIN_TYPES.get(element, element)
    return values_of(round_to_codes(torch.tensor(values, dtype=dtype), element), element, torch.float64).tolist()


@pytest.mark.parametrize("name", FLOAT8)
def test_every_code_means_what_torch_says(name):
    codes, element = torch.arange(256).to(torch.uint8), FLOAT_TYPES[name]
    assert_same(values_of(codes, element, torch.float32), codes.view(torch_dtype(element)).float())


@pytest.mark.parametrize("name", [name for name in FLOAT8 if FLOAT_TYPES[name].signed])
def test_every_float16_in_range_rounds_as_in_torch(name):
    element = FLOAT_TYPES[name]
    values = torch.arange(1 << 16).to(torch.int16).view(torch.float16).float()
    values = values[values.abs() <= element.largest]
    assert torch.equal(round_to_codes(values, element), values.to(torch_dtype(element)).view(torch.uint8))


@pytest.mark.parametrize("element", SMALL, ids=str)
def test_values_ties_and_their_neighbours(element):
    values = torch.tensor(all_values(element)[: element.largest_code + 1], dtype=torch.float32)
    codes = torch.arange(len(values))
    ties = ((values[:-1].double() + values[1:].double()) / 2).float()
    assert round_to_codes(values, element).tolist() == codes.tolist()
    assert round_to_codes(ties, element).tolist() == (codes[:-1] + codes[:-1] % 2).tolist()
    assert round_to_codes(ties.nextafter(values[:-1]), element).tolist() == codes[:-1].tolist()
    assert round_to_codes(ties.nextafter(values[1:]), element).tolist() == codes[1:].tolist()
    assert rounded([math.inf, -math.inf], element) == [element.largest, element.lowest]


def test_nan_stays_only_where_the_type_has_one():
    for element in [*SMALL, "float16", "bfloat16", "float32"]:
        has_nan = isinstance(element, str) or any(map(math.isnan, all_values(element)))
        (result,) = rounded([-math.nan], element)
        assert math.isnan(result) if has_nan else (result, math.copysign(1, result)) == (0, 1)


def test_the_sign_of_zero_is_kept_unless_it_would_be_nan():
    tiny = torch.tensor([-0.0, -1e-9])
    assert round_to_codes(tiny, FLOAT_TYPES["float4_e2m1fn"]).tolist() == [8, 8]
    assert round_to_codes(tiny, FLOAT_TYPES["float8_e4m3fnuz"]).tolist() == [0, 0]


def test_integers_round_to_even_and_saturate():
    assert rounded([0.5, 1.5, -2.5, 7.5, -9, math.nan, math.inf], "int4") == [0, 2, -2, 7, -8, 0, 7]
    assert rounded([-1, 3e9, 5e9], "uint32") == [0, 3_000_000_000, 2**32 - 1]
    assert rounded([1e30, -1e30], "int64") == [2**63 - 1, -(2**63)]
    assert rounded([70000, -5, 40000], "uint16", torch.int64) == [65535, 0, 40000]


def test_a_table_gives_ties_to_the_lowest_code():
    table = TableType((2.0, 0.0, 2.0, -1.0))
    values = torch.tensor([1.0, 0.99, -0.5, -0.51, 9.0, -math.inf, math.nan])
    assert round_to_codes(values, table).tolist() == [0, 1, 1, 3, 0, 3, 1]


def test_wide_floats_saturate_and_round_once():
    assert rounded([1e6, -math.inf], "float16") == [65504, -65504]
    assert rounded([1 + 2**-11 + 2**-40], "float16", torch.float64) == [1 + 2**-10]
    values = normal(1000)
    assert rounded(values.tolist(), "bfloat16", torch.float64) == values.bfloat16().tolist()
