"""What users have saved must keep its meaning. Do not regenerate these samples to make a change pass."""

import json
import random
import zlib
from pathlib import Path

import pytest
import torch
from support.values import format_of, raw_bytes

import garrison_dsl as gq
from garrison_dsl.nn.weight import blank
from garrison_dsl.tensors.binding import describe

LAYOUTS = json.loads(Path(__file__).with_name("layouts_v1.json").read_text())


def fingerprint(name):
    """The format's tensors at one shape, and a checksum of what some fixed bytes in them stand for."""
    format, draw = format_of(name), random.Random(0)
    fields = blank(format, (136, 512), torch.device("cpu")).fields
    for field in fields.values():
        noise = torch.frombuffer(bytearray(draw.randbytes(field.nbytes)), dtype=torch.uint8)
        field.view(-1).view(torch.uint8).copy_(noise)
        if field.dtype in (torch.float16, torch.bfloat16, torch.float32):
            field.copy_(noise[: field.numel()].view(field.shape) / 64 + 1)  # no scale that overflows the rest
    values = format.bind(fields, (136, 512)).dequantize().nan_to_num() + 0.0  # one NaN and one zero
    tensors = ", ".join(f"{key}: {describe(field)}" for key, field in fields.items())
    return f"{tensors}; {zlib.crc32(bytes(raw_bytes(values))):08x}"


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_library_format_reads_the_same_bytes_in_the_same_way(name):
    assert fingerprint(name) == LAYOUTS[name]


def test_a_saved_state_loads():
    codes = torch.tensor([[0x21, 0xF7] + [0] * 14], dtype=torch.uint8)
    scales = torch.tensor([[128]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    state = {"weight.q": codes, "weight.s": scales, "bias": torch.tensor([3.0])}
    layer = gq.nn.QuantLinear.from_float(torch.nn.Linear(32, 1), "std.mx.mxfp4")
    layer.load_state_dict(state)
    assert layer.weight.dequantize().tolist() == [[1, 2, 12, -12] + [0] * 28]
    assert {key: raw_bytes(each) for key, each in layer.state_dict().items()} == {
        key: raw_bytes(each) for key, each in state.items()
    }
