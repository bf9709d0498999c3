"""A layer keeps only its panels, and gives its stored layout back bit for bit. An export can pack them too."""

import json
from functools import partial

import pytest
import torch
import tvm_ffi
from support.checking import THOROUGH, USES, linear
from support.command import ROOT, printed
from support.processors import packing
from support.values import raw_bytes

import garrison_dsl as gq
from garrison_dsl.export import files
from garrison_dsl.export.interface import interface_of
from garrison_dsl.language import library
from garrison_dsl.nn import weight
from garrison_dsl.tensors.random_formats import random_quantized

FORMATS = [entry.qualified_name for entry in library() if entry.is_format and entry.instantiable]
QUICK = [("cpu", "gptq_act"), ("cpu", "q4_k"), ("metal", "q6_k"), ("cpu", "iq1_m")]


def drawn(name, shape, seed=0):
    return random_quantized(gq.loads(USES).format(name)._ir, shape, seed)


def state_of(w):
    return {f"weight.{name}": field for name, field in w.fields.items()}


def assert_holds(layer, w):
    found, wanted = layer.state_dict(), state_of(w)
    assert {key: raw_bytes(each) for key, each in found.items()} == {
        key: raw_bytes(each) for key, each in wanted.items()
    }


@pytest.mark.parametrize(
    ("place", "name"), QUICK + [(p, name) for p in ("cpu", "metal") for name in FORMATS] * THOROUGH
)
@pytest.mark.parametrize("shape", [(72, 512), *[(2, 40, 512)] * THOROUGH])
def test_the_stored_layout_is_rebuilt_from_the_panels(place, name, shape, monkeypatch):
    monkeypatch.setattr(weight, "Kernel", partial(weight.Kernel, emulated=packing(place)))
    w = drawn(name, shape)
    layer = (gq.nn.QuantLinear if len(shape) == 2 else gq.nn.QuantExperts)(w)
    layer._weight.kernel(torch.bfloat16)
    memory = layer._weight._held
    if (place, name) in QUICK and len(shape) == 2:  # a scale that was computed, for one, has to be kept as stored
        assert memory.nbytes - memory._packs[0].values["$packed0"].nbytes < w.nbytes / 3
    assert_holds(layer, w)


def test_a_layer_of_a_real_size_takes_new_values_and_gives_its_gradient():
    first, second = (drawn("mxfp4", (264, 256), seed) for seed in (0, 1))
    layer, x = gq.nn.QuantLinear(first), torch.randn(2, 256, requires_grad=True)
    layer(x)
    layer.load_state_dict(state_of(second))
    y, dense = layer(x), second.dequantize()
    y.sum().backward()
    torch.testing.assert_close(y, x @ dense.T, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(x.grad, dense.sum(0).expand(2, -1), atol=1e-3, rtol=1e-4)
    assert layer._weight._held.nbytes < 1.1 * first.nbytes
    assert_holds(layer, second)
    assert raw_bytes(first.fields["q"]) == raw_bytes(drawn("mxfp4", (264, 256)).fields["q"])


def test_an_export_sorts_and_packs_if_it_is_asked_to(tmp_path):
    spec, output = tmp_path / "linear.gq", tmp_path / "linear.so"
    spec.write_text(linear("gptq_act", "float32", "float32"))
    printed("compile", spec, "--target", "cpu", "--dims", "N=264,K=256", "-o", output, "--prepare")
    library, w = tvm_ffi.load_module(str(output)), drawn("gptq_act", (264, 256))
    manifest = json.loads(output.with_suffix(".json").read_text())
    assert manifest["path"] == "cpu-panels"
    packed = torch.empty(library["packed_bytes"](), dtype=torch.uint8)
    library["prepare"](*(w.fields[each["name"][2:]] for each in manifest["weights"]), packed)
    for rows in (1, 21):
        x, y = torch.randn(rows, 256), torch.empty(rows, 264)
        library["run"](x, y, packed, torch.empty(library["workspace_bytes"](rows), dtype=torch.uint8))
        torch.testing.assert_close(y, x @ w.dequantize().T, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "metal"])
def test_otherwise_an_export_takes_its_weights_as_stored(target, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "export", lambda request: {".txt": str(interface_of(request).weights).encode()})
    printed("compile", ROOT / "examples/linear.gq", "--target", target, "--dims", "N=1024,K=1024", "-o", tmp_path / "f")
    assert (tmp_path / "f.txt").read_text() == "()"
