import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.command import KERNELS, LINEAR, garrison, printed, refusal

import garrison_dsl as gq

SMALL = ("--dims", "M=5,N=64,K=128")
ON_CPU = ("run", LINEAR, "--target", "cpu")


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    return {"x": torch.randn(5, 128, generator=generator).bfloat16(), "w": torch.randn(64, 128, generator=generator)}


def by_fields(tensors):
    w = gq.load(LINEAR).format("mxfp4").quantize(tensors["w"])
    return {"x": tensors["x"], "w.q": w.fields["q"], "w.s": w.fields["s"]}


def saved(tensors, folder):
    save_file(tensors, folder / "in.safetensors")
    return folder / "in.safetensors"


def test_random_inputs_follow_the_seed(tmp_path):
    outputs = []
    for seed in (1, 1, 2):
        result = garrison(*ON_CPU, *SMALL, "--seed", seed, "--output", tmp_path / "y")
        assert result.status == 0 and "all 320 elements are within the error bound" in result.out
        assert "compiling" in result.err
        outputs.append((tmp_path / "y").read_bytes())
    assert outputs[0] == outputs[1] != outputs[2]


@pytest.mark.parametrize("stored", [dict, by_fields])
def test_inputs_from_a_file_give_their_product(stored, tensors, tmp_path):
    output = tmp_path / "the output.safetensors"
    assert "at M=5, K=128, N=64\n" in printed(*ON_CPU, "--inputs", saved(stored(tensors), tmp_path), "--output", output)
    expected = tensors["x"].float() @ gq.load(LINEAR).format("mxfp4").quantize(tensors["w"]).dequantize().T
    torch.testing.assert_close(load_file(output), {"y": expected.bfloat16()})
    assert sorted(os.listdir(tmp_path)) == ["in.safetensors", output.name]


def test_a_scalar_input_and_a_quantized_output(tensors, tmp_path):
    spec = tmp_path / "encode.gq"
    spec.write_text("use std.mx kernel f(v: float32[N, K], a: float32) -> z: mxfp4[N, K] { z[n, k] = a * v[n, k] }")
    inputs = saved({"v": tensors["w"], "a": torch.tensor(2.0)}, tmp_path)
    printed("run", spec, "--target", "cpu", "--inputs", inputs, "--output", tmp_path / "z")
    written, expected = load_file(tmp_path / "z"), gq.load(spec).format("mxfp4").quantize(2 * tensors["w"]).fields
    assert written.keys() == {"z.q", "z.s"}
    assert all(torch.equal(written[f"z.{name}"].view(torch.uint8), expected[name].view(torch.uint8)) for name in "qs")


def test_a_size_that_no_field_shows_comes_from_dims(tensors, tmp_path):
    w = gq.load(KERNELS).format("bnb4").quantize(tensors["w"])
    inputs = {"dy": torch.ones(2, 64).bfloat16(), "w.q": w.fields["q"], "w.absmax": w.fields["absmax"]}
    command = ("run", KERNELS, "--kernel", "input_grad", "--target", "cpu", "--inputs", saved(inputs, tmp_path))
    assert "do not determine the size K of 'w'" in refusal(*command)
    assert "all 256 elements are within" in printed(*command, "--dims", "K=128")


@pytest.mark.parametrize("flags", [(), ("--in-place",)])
def test_emulation_runs_a_cuda_path(flags):
    out = printed("run", LINEAR, "--target", "sm90", "--emulate", *SMALL, *flags)
    assert "on sm90, emulated" in out and "path:   tensor-core" in out and "are within the error bound" in out


def test_a_wrong_result_fails(monkeypatch):
    call = gq.PreparedKernel.__call__
    monkeypatch.setattr(gq.PreparedKernel, "__call__", lambda self, **inputs: call(self, **inputs) * 1.25)
    result = garrison(*ON_CPU, *SMALL)
    assert result.status == 1 and "outside the error bound" in result.out and "the first is [0, 0]" in result.out


def test_a_missing_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    message = refusal("run", LINEAR, "--target", "sm90")
    assert "--target sm90 needs such a GPU" in message and "--emulate" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "has no tensor 'x'"),
        ({"w.s": None}, "has no tensor 'w.s'"),
        ({"bias": torch.ones(1)}, "holds 'bias', which no argument takes"),
        ({"w": torch.ones(64, 128)}, "holds 'w.q', 'w.s', which no argument takes"),
        ({"w": torch.ones(64, 64, dtype=torch.uint8), "w.q": None, "w.s": None}, "'w' cannot be encoded"),
        ({"x": torch.ones(5, 128)}, "'x' must be bfloat16[M, K], but it is float32[5, 128]"),
        ({"x": torch.ones(5, 96).bfloat16()}, "'w.q' must be uint8[64, 48]"),
    ],
)
def test_wrong_tensors(change, message, tensors, tmp_path):
    stored = {name: tensor for name, tensor in (by_fields(tensors) | change).items() if tensor is not None}
    assert message in refusal(*ON_CPU, "--inputs", saved(stored, tmp_path))


def test_dims_must_agree_with_the_file(tensors, tmp_path):
    assert "--dims gives M=6, but" in refusal(*ON_CPU, "--inputs", saved(tensors, tmp_path), "--dims", "M=6")


@pytest.mark.parametrize("kept", [0, 4, 40, -1])
def test_a_cut_off_file(kept, tensors, tmp_path):
    path = saved(tensors, tmp_path)
    path.write_bytes(path.read_bytes()[:kept])
    assert "is not a whole safetensors file" in refusal(*ON_CPU, "--inputs", path)


def test_a_pickle_is_not_loaded(tensors, tmp_path):
    torch.save(tensors, tmp_path / "in.pt")
    assert "is not a whole safetensors file" in refusal(*ON_CPU, "--inputs", tmp_path / "in.pt")


def test_missing_files_and_folders_are_found_before_compiling(tmp_path):
    assert refusal(*ON_CPU, "--inputs", tmp_path / "absent").startswith("error: there is no file")
    assert refusal(*ON_CPU, "--output", tmp_path / "absent" / "y").startswith("error: cannot write")
    assert refusal(*ON_CPU, "--output", tmp_path).startswith("error: cannot write")


@pytest.mark.parametrize(
    ("fault", "message"), [(KeyboardInterrupt(), "error: interrupted"), (OSError(28, "No space"), "No space")]
)
def test_a_failed_write_leaves_the_old_file_whole(fault, message, tmp_path, monkeypatch):
    def fail(descriptor):
        raise fault

    printed(*ON_CPU, *SMALL, "--output", tmp_path / "y")
    old = (tmp_path / "y").read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    result = garrison(*ON_CPU, *SMALL, "--seed", 1, "--output", tmp_path / "y")
    assert result.status == 1 and message in result.err
    assert os.listdir(tmp_path) == ["y"] and (tmp_path / "y").read_bytes() == old
