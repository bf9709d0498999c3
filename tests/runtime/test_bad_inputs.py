"""Tensors that no kernel can read, and a machine that cannot build or store one: each is one clear error."""

import errno
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support.checking import kernel_on, linear
from support.command import LINEAR, ROOT, refusal
from support.values import normal
from torch._subclasses import FakeTensorMode

import garrison_dsl as gq
from garrison_dsl.export import files

COMPILE = ["compile", LINEAR, "--target", "cpu", "--dims", "N=64,K=128", "-o"]
X = normal(4, 128).bfloat16()


@pytest.fixture(scope="module")
def w():
    return gq.loads("").format("std.mx.mxfp4").quantize(normal(64, 128))


def message_of(call, *args, **kwargs):
    with pytest.raises(gq.Error) as caught:
        call(*args, **kwargs)
    (diagnostic,) = caught.value.diagnostics
    return diagnostic.message


def freed():
    x = X.clone()
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_without_memory_is_refused_although_its_shape_was_seen_before(w):
    prepared = kernel_on("cpu", linear("mxfp4")).prepare(w=w)
    prepared(X)
    for x in (freed(), X.to_sparse(), FakeTensorMode().from_tensor(X)):
        assert message_of(prepared, x) == "'x' has no memory that a kernel could read"
    assert "no memory" in message_of(torch.vmap(prepared), X[None])


def test_sparse_and_nested_tensors_are_named(w):
    nested = torch.nested.nested_tensor([X[0], X[1]], layout=torch.jagged)
    for call in (kernel_on("cpu", linear("mxfp4")).prepare(w=w), gq.nn.QuantLinear(w), w.format.quantize):
        assert "torch.sparse_coo" in message_of(call, X.to_sparse())
        assert "a nested tensor" in message_of(call, nested)
    assert "torch.sparse_coo" in message_of(w.format.bind, {**w.fields, "q": w.fields["q"].to_sparse()}, w.shape)
    assert "meta device" in message_of(w.format.quantize, X.to("meta"))


def test_fields_that_were_replaced_are_checked(w):
    kernel = kernel_on("cpu", linear("mxfp4"))
    short, missing = (replace(w, fields=each) for each in ({**w.fields, "q": w.fields["q"][:1]}, {"q": w.fields["q"]}))
    assert "'w.q' must be uint8[64, 64]" in message_of(kernel.prepare, w=short)
    assert "no tensor was given for 'w.s'" in message_of(kernel, X, missing)
    assert "type int" in message_of(gq.nn.QuantLinear(w).load_state_dict, {"weight.q": 3, "weight.s": w.fields["s"]})


@pytest.mark.parametrize(
    ("script", "message"),
    [("\0", "cannot start"), ("#!/bin/sh\nexit 3", "its exit code was 3"), ("#!/bin/sh\n", "is not a compiler")],
)
def test_a_broken_compiler(tmp_path, monkeypatch, script, message):
    (tmp_path / "c++").write_text(script)
    (tmp_path / "c++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    assert message in refusal(*COMPILE, tmp_path / "linear.so")


def test_a_cache_in_a_home_that_does_not_exist(monkeypatch):
    monkeypatch.setenv("GARRISON_CACHE_DIR", "~no-such-user/cache")
    assert "no home folder" in refusal(*COMPILE, "linear.so")


def test_a_home_in_which_tilelang_cannot_make_its_folder(tmp_path):
    (tmp_path / "home").write_text("a file is in the way")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TILELANG_")}
    environment |= {"HOME": f"{tmp_path}/home", "GARRISON_CACHE_DIR": f"{tmp_path}/cache"}
    command = [sys.executable, "-m", "garrison_dsl", "lower", LINEAR, "--target", "cpu", "--emit", "source"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "set TILELANG_CACHE_DIR" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_refuses_a_write_keeps_no_part_of_it(tmp_path, monkeypatch, code):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setenv("GARRISON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "fsync", refuse)
    assert f"kernel cache {tmp_path}/v1: {os.strerror(code)}" in refusal(*COMPILE, tmp_path / "linear.so")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_an_export_that_cannot_be_finished_leaves_the_old_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "export", lambda _: {".so": b"new", ".h": b"new"})
    (tmp_path / "linear.so").write_text("old")
    (tmp_path / "linear.h").mkdir()
    assert "linear.h" in refusal(*COMPILE, tmp_path / "linear.so")
    assert (tmp_path / "linear.so").read_text() == "old" and len(list(tmp_path.iterdir())) == 2
    assert "not a regular file" in refusal(*COMPILE, f"{tmp_path}/folder/")


def test_tune_names_only_its_own_options(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--emulate" not in refusal("tune", LINEAR, "--target", "sm90")
    assert "need a spec" in refusal("tune", "--export", tmp_path / "a.json", "--dump", tmp_path / "b.json")
