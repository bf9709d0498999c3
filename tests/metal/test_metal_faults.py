"""The emulator notices when the Metal source is damaged."""

import re
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from support.checking import USES, check, check_random, kernel_on, linear

import garrison_dsl as gq
from garrison_dsl.backends import METAL
from garrison_dsl.emulation import metal
from garrison_dsl.emulation.metal.translation import check_address_spaces
from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.runtime import machine

CLANG = shutil.which("clang++")
needs_clang = pytest.mark.skipif(CLANG is None, reason="needs clang++")
GEMM, GEMV = ({"M": rows, "N": 72, "K": 256} for rows in (37, 3))
MEAN = """format centred[n, k] { q: int5[n, k]; c: float16[n]; decode q + c
  encode v { c = mean[c](v); q = v - c } }
"""


@pytest.fixture
def damage(monkeypatch):
    """Replaces one match of a pattern in all source that is loaded from then on."""
    intact = METAL.source

    def apply(pattern, replacement, number=0):
        def damaged(program, target):
            source = intact(program, target)
            match = list(re.finditer(pattern, source.text))[number]
            before, after = source.text[: match.start()], source.text[match.end() :]
            return replace(source, text=before + match.expand(replacement) + after)

        monkeypatch.setattr(METAL, "source", damaged)
        machine._load.cache_clear()

    yield apply
    machine._load.cache_clear()


def run(sizes):
    return check_random("metal", linear("bnb4"), sizes, prepare=())


def source(sizes):
    return METAL.source(run(sizes).plan.programs[0], TARGETS["metal"]).text


@pytest.mark.parametrize("sizes", [GEMM, GEMV])
def test_the_order_of_threads_changes_no_bit(sizes, damage, monkeypatch):
    forward = run(sizes).output
    monkeypatch.setattr(metal, "compile_shader", partial(metal.compile_shader, reverse=True))
    machine._load.cache_clear()
    assert run(sizes).output.equal(forward)


@pytest.mark.parametrize("number", range(4))
def test_each_barrier_is_missed(number, damage):
    assert source(GEMM).count("gq_sync_block();") == 4
    damage(r"gq_sync_block\(\);", "", number)
    with pytest.raises(AssertionError, match="bound"):
        run(GEMM)


@pytest.mark.parametrize("sizes", [GEMM, GEMV])
def test_a_wrong_shift_is_noticed(sizes, damage):
    damage(r"(gq_bit_field\(\w+), 4, 4\)", r"\1, 3, 4)")
    with pytest.raises(AssertionError, match="bound"):
        run(sizes)


@pytest.mark.parametrize(
    ("sizes", "pattern", "replacement", "message"),
    [
        (GEMV, r"gq_ld_global_b16\(arg_x, ", r"\g<0>8 + ", "at byte 1536 of 'arg_x' is outside its 1536 bytes"),
        (GEMV, r"gq_st_global_b16\(arg_y, ", r"\g<0>-1 + ", "at byte -2 of 'arg_y'"),
        (GEMV, r"thread float a_run\[8\]", "thread float a_run[7]", "index 7 is outside an array of type 'float"),
        (GEMV, r"gq_simd_sum\((lane_sums\[\w+\])\)", r"threadIdx.x % 2 ? simd_sum(\1) : 0", "deadlock"),
        (GEMM, r"float tiles\[\d+\]", "float tiles[3400]", "of 'tiles' is outside its 13600 bytes"),
        (GEMM, r"float tiles\[\d+\]", "float tiles[8193]", "overflows threadgroup memory"),
        (GEMM, r", 36, 0, \(bool\)1", ", 360, 0, (bool)1", "of 'tiles' is outside"),
        (GEMM, r"a_matrices\[\w+\], \(&\(tiles\[", r"\g<0>threadIdx.x % 2 + ", "disagree on the operands"),
        (GEMM, r"gq_sync_block\(\);", r"if (threadIdx.x >= 96) return; \g<0>", "deadlock"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_is_named(sizes, pattern, replacement, message, damage):
    damage(pattern, replacement)
    with pytest.raises(gq.Error, match=message):
        run(sizes)


def test_fast_math_would_lose_a_nan(damage):
    text, x = "kernel f(x: float32[M]) -> y: int8[M] { y[m] = x[m] }", torch.tensor([torch.nan, 3])
    assert check(kernel_on("metal", text), {"x": x}).output.tolist() == [0, 3]
    damage(r"#pragma METAL fp math_mode\(safe\)", "")
    assert kernel_on("metal", text)(x).tolist() != [0, 3]


@pytest.mark.parametrize(
    "line", ["double wide;", "float x = cosf(1.f);", "long least = min(1, 2l);", "int thread = 0;"]
)
def test_what_metal_lacks_does_not_compile(line):
    with pytest.raises(gq.Error, match="failed"):
        metal.compile_shader(source(GEMV).replace("thread float a_run", f"{line} thread float a_run"))


def test_the_source_is_self_contained_and_names_every_address_space():
    plan = check_random("metal", linear("bnb4", y="centred", uses=USES + MEAN), GEMM, prepare=()).plan
    assert len(plan.programs) == 3
    for program in plan.programs:
        text = re.sub(r"//.*", "", METAL.source(program, TARGETS["metal"]).text)
        assert text.isascii() and re.findall(r"#include.*", text) == ["#include <metal_stdlib>"]
        assert set(re.findall(r"(\w+) \w+\* ", text)) == {"device"}
        assert all(line.startswith("GQ_TABLE") for line in re.findall(r"^\S.*\[\] = .*", text, re.MULTILINE))
        if CLANG:
            check_address_spaces(text, CLANG)


@needs_clang
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("static_cast<const device Word*>", "static_cast<const Word*>"),
        ("gq_ld_global_b##bits(const device void*", "gq_ld_global_b##bits(const thread void*"),
        ("threadgroup float tiles", "thread float tiles"),
    ],
)
def test_clang_notices_a_wrong_address_space(old, new):
    check_address_spaces(source(GEMM), CLANG)
    with pytest.raises(gq.Error, match="failed"):
        check_address_spaces(source(GEMM).replace(old, new), CLANG)
