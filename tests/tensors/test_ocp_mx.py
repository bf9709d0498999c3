"""`std.mx` against the tables and the conversion rule of the OCP Microscaling Formats specification, version 1.0."""

import math

import pytest
import torch

import garrison_dsl as gq

# The largest element, and the smallest above 0.
ELEMENTS = {
    "mxfp4": (6.0, 0.5),
    "mxfp6_e2m3": (7.5, 0.125),
    "mxfp6_e3m2": (28.0, 0.0625),
    "mxfp8": (448.0, 2.0**-9),
    "mxfp8_e5m2": (57344.0, 2.0**-16),
    "mxint8": (127 / 64, 1 / 64),
}


def quantized(name, *values):
    block = torch.zeros(1, 32)
    block[0, : len(values)] = torch.tensor(values)
    return gq.loads("use std.mx").format(name).quantize(block)


def scale_code(tensor):
    return tensor.fields["s"].view(torch.uint8).item()


@pytest.mark.parametrize("name", ELEMENTS)
def test_the_scale_rounds_down_and_elements_clamp_or_round_to_even(name):
    largest, least = ELEMENTS[name]
    under_next_power = 2.0 ** (math.floor(math.log2(largest)) + 1) * (1 - 2.0**-20)
    values = under_next_power, -under_next_power, least, least / 2, least * 1.5
    tensor = quantized(name, *(8 * value for value in values))
    assert scale_code(tensor) == 127 + 3
    assert (tensor.dequantize()[0, :5] / 8).tolist() == [largest, -largest, least, 0, 2 * least]


@pytest.mark.parametrize("name", ELEMENTS)
def test_the_ends_of_the_scale(name):
    tensor = quantized(name)
    assert scale_code(tensor) == 0 and not tensor.dequantize().any()
    tensor.fields["s"].view(torch.uint8).fill_(255)
    assert tensor.dequantize().isnan().all()
