"""Each set of vector instructions: on this CPU if it has the set, under qemu, as plain loops, and assembled."""

import platform
import re
import shutil

import pytest
from support.checking import THOROUGH, check, linear, needs_gpu, source_of
from support.processors import MODELS, compiler_for, in_plain_loops, kernel_for, packing, planned, under_qemu

import garrison_dsl as gq
from garrison_dsl.backends.library import includes
from garrison_dsl.hardware import vectors
from garrison_dsl.hardware.vectors import VECTOR_SETS, host_vectors
from garrison_dsl.tensors import random_inputs
from garrison_dsl.toolchain.tools import run_tool

# Between them, these use every operation that differs among the sets.
INTEGERS, FLOATS, GRID = ("q8_0", "iq4_xs"), ("bfloat16", "bnb4"), ("q8_0", "iq2_xs")
PAIRS = [INTEGERS, FLOATS, ("q8_0", "q4_k"), ("q8_0", "q8_0"), ("bfloat16", "nvfp4"), ("int8_row", "int4_group")]
PAIRS += [GRID]
KEPT = "auto kept = gemm_kernel;"  # nothing else would use it


def checked(target, x, w, rows=(1, 9)):
    kernel = kernel_for(target, linear(w, x, "float32"))
    draws = (random_inputs(kernel._ir, {"M": m, "N": 40, "K": 512}, exact=exact) for m in rows for exact in (1, 0))
    plans = [check(kernel, inputs, "w").plan for inputs in draws]
    assert all(plan.panels and plan.panels.vectors == target.vectors for plan in plans)
    return plans


def cases(quick, names):
    every = [(name, *pair) for name in names for pair in PAIRS]
    return pytest.mark.parametrize(("name", "x", "w"), every if THOROUGH else [(name, *pair) for name, pair in quick])


@cases([("neon-dot", INTEGERS), ("neon", FLOATS), ("avx2", FLOATS)], MODELS)
def test_under_qemu(name, x, w, monkeypatch, tmp_path):
    checked(under_qemu(name, monkeypatch, tmp_path), x, w, rows=(1, 9) if THOROUGH else (9,))


@cases([("avx512-bf16", INTEGERS), ("avx512-bf16", ("bfloat16", "awq"))], ["avx512-bf16", "avx512-vnni"])
def test_in_plain_loops_and_assembled(name, x, w):
    plan = checked(in_plain_loops(name), x, w, rows=(1, 9) if THOROUGH else (9,))[-1]
    command = [compiler_for("x86_64"), "-std=c++17", "-O2", "-w", *VECTOR_SETS[name].flags, *includes()]
    assembly = run_tool([*command, "-Wa,-al", "-c", "-xc++", "-", "-o", "/dev/null"], source_of(plan) + KEPT)
    opcode = plan.panels.gemm_dot.name.replace("231", r"\d+")
    assert len(re.findall(rf"{opcode}\s.*zmm", assembly)) >= 16


@pytest.mark.parametrize("machine", [pytest.param("host"), pytest.param("gpu", marks=[needs_gpu, pytest.mark.gpu])])
@pytest.mark.parametrize("name", [name for name in VECTOR_SETS if "512" in name or "neon" in name])
def test_on_this_cpu(name, machine):
    """A GPU's host is often the only machine at hand that has these sets."""
    if not vectors._host_features().issuperset(VECTOR_SETS[name].features):
        pytest.skip(f"this CPU lacks {name}")
    for x, w in PAIRS if THOROUGH or machine == "gpu" else [INTEGERS, FLOATS, GRID]:
        checked(packing("cpu", VECTOR_SETS[name]), x, w)


@pytest.mark.skipif(not shutil.which("clang++") or platform.machine() != "x86_64", reason="needs clang++ on x86")
@pytest.mark.parametrize("name", VECTOR_SETS if THOROUGH else ["avx2", "neon-dot"])
def test_clang_takes_the_source(name):
    other = ["--target=aarch64-linux-gnu"] if "neon" in name and compiler_for("aarch64") else []
    command = ["clang++", *other, "-std=c++17", "-O1", "-w", *VECTOR_SETS[name].flags, *includes(), "-S", "-xc++", "-"]
    for x, w in PAIRS if THOROUGH else [INTEGERS if other else FLOATS]:
        plan = planned(packing("cpu", VECTOR_SETS[name]), linear(w, x, "float32"), rows=9)
        opcode = plan.panels.gemm_dot.name.removesuffix("231ps") if name != "portable" else "mulps"
        assert opcode in run_tool([*command, "-ffp-contract=fast", "-o", "-"], source_of(plan) + KEPT)


@pytest.mark.parametrize(
    ("features", "wanted", "expected"),
    [
        (VECTOR_SETS["avx512-bf16"].features, "", "avx512-bf16"),
        (VECTOR_SETS["avx512-bf16"].features, "avx2", "avx2"),
        ((*VECTOR_SETS["avx2"].features, "avx512f", "avx512bw"), "", "avx2"),
        (("asimd",), "", "neon"),
        (("sse2",), "", "portable"),
    ],
)
def test_the_best_set_is_taken_unless_a_narrower_one_is_named(features, wanted, expected, monkeypatch):
    monkeypatch.setattr(vectors, "_host_features", lambda: frozenset(features))
    monkeypatch.setenv("GARRISON_CPU", wanted)
    assert host_vectors().name == expected


@pytest.mark.parametrize("wanted", ["avx512-vnni", "sse9"])
def test_a_set_that_the_cpu_lacks_is_refused(wanted, monkeypatch):
    monkeypatch.setattr(vectors, "_host_features", lambda: frozenset(VECTOR_SETS["avx2"].features))
    monkeypatch.setenv("GARRISON_CPU", wanted)
    with pytest.raises(gq.Error, match=f"GARRISON_CPU is '{wanted}', and this CPU has avx2, portable"):
        host_vectors()
