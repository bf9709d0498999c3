"""Tensors that no kernel can read, and a machine that cannot build or store one: each is one clear error."""

import errno
import os
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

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


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_sparse_and_nested_tensors_are_named(w, layout):
    nested, kernel = torch.nested.nested_tensor([X[0], X[1]], layout=layout), kernel_on("cpu", linear("mxfp4"))
    prepared = kernel.prepare(w=w)
    calls = [prepared, prepared.explain, gq.nn.QuantLinear(w), w.format.quantize]
    calls += [lambda x: kernel(x, w), lambda x: kernel.prepare(x=x), lambda x: kernel.reference(x, w)]
    calls += [
        lambda y: kernel.check(y, X, w),
        lambda q: gq.nn.QuantLinear(w).load_state_dict({"weight.q": q, "weight.s": w.fields["s"]}),
    ]
    for call in calls:
        assert "torch.sparse_coo" in message_of(call, X.to_sparse())
        assert "a nested tensor" in message_of(call, nested)
    assert "torch.sparse_coo" in message_of(w.format.bind, {**w.fields, "q": w.fields["q"].to_sparse()}, w.shape)
    assert "meta device" in message_of(w.format.quantize, X.to("meta"))


@pytest.mark.parametrize("element", ["float32", "int32"])
def test_a_number_too_large_for_any_float(element):
    kernel = kernel_on(
        "cpu", f"kernel f(x: bfloat16[M, K], a: {element}) -> y: float32[M, K] {{ y[m, k] = a * x[m, k] }}"
    )
    if element == "float32":
        kernel(X, 2**1023), kernel(X, Fraction(1, 2))  # a call that is remembered must not vouch for the next
    for number in (10**400, -(10**5000), 2**1024 - 1, Fraction(10**400, 3)):
        for call in (kernel, kernel.reference, lambda x, a: kernel.prepare(a=a)):
            assert message_of(call, X, number) == f"'a' must be {element}, but it is too large for any float"


@pytest.mark.parametrize("size", [10**400, 10**5000, -(10**5000)], ids=["long", "unprintable", "negative"])
def test_a_size_too_large_for_any_tensor(w, size):
    assert len(message_of(w.format.bind, w.fields, (size, 128))) < 200


def test_what_is_not_text():
    spec = gq.loads(linear("mxfp4"))
    assert message_of(gq.loads, b"use std.mx") == "a spec's text must be a str, not bytes"
    assert "not PosixPath" in message_of(gq.loads, LINEAR)
    assert "takes a path, not NoneType" in message_of(gq.load, None)
    assert "must be a str, not bytes" in message_of(spec.format, b"mxfp4")
    assert "must be a str, not list" in message_of(spec.kernel, ["linear"])
    assert "must be a str, not int" in message_of(spec.kernel, emulate=90)
    assert gq.load(bytes(LINEAR)).kernels == ("linear",)


@pytest.mark.parametrize("place", [0, 100_000, 200_000])
@pytest.mark.parametrize("fault", ["?", "z" * 50_000, "9" * 50_000], ids=["mark", "name", "number"])
def test_an_error_on_a_long_line_quotes_only_its_surroundings(place, fault):
    text = f"format f[k] {{ q: int4[k]; decode{' ' * place} {fault}{' ' * (200_000 - place)} }}"
    with pytest.raises(gq.Error) as caught:
        gq.loads(text)
    head, line, carets = str(caught.value).split("\n")
    assert len(str(caught.value)) < 1000 and head.startswith(f"<string>:1:{34 + place}:")
    assert line[carets.index("^") - 1 :].startswith(f" {fault[:40]}")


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
