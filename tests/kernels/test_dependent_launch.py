"""A kernel may start before the one before it has ended, and must touch no memory until it has."""

import re
from dataclasses import replace

import pytest
import torch
from support.checking import GPU, USES, kernel_on, linear
from targets.plans import plan_for
from targets.sass import instructions, needs_assembler

import garrison_dsl as gq
from garrison_dsl.backends import CUDA
from garrison_dsl.runtime import plans

# The GEMM's weights, its activations and their scales all come from the launches just before it.
REQUANTIZING = f"""{USES}kernel f(x: bfloat16[M, K], w: bfloat16[K, K]) -> y: bfloat16[M, K] {{
  let a: fp8_group[m, k] = x[m, k]
  let b: fp8_block[n, k] = w[n, k] * x[0, k]
  y[m, n] = tanh(sum[k](a[m, k] * b[n, k]) / 16)
}}"""
NORMED = f"""{USES}kernel f(x: bfloat16[M, K], w: nvfp4[K, K]) -> y: bfloat16[M, K] {{
  let r: float32[m] = 1 / sqrt(mean[k](x[m, k] * x[m, k]))
  let a: bfloat16[m, k] = x[m, k] * r[m]
  y[m, n] = x[m, n] + sum[k](a[m, k] * w[n, k]) / 64
}}"""
ACCESS = r"LDG|STG|LD\b|ST\b|ATOMG|RED|UBLKCP|UTMALDG|UTMASTG"


def before_the_wait(sass):
    opcodes = [opcode for opcode, _ in instructions(sass)]
    return " ".join(opcodes[: opcodes.index("ACQBULK")])


@needs_assembler
def test_the_compiler_moves_no_access_above_the_wait():
    """It may move a load that it takes for constant, so there must be none."""
    plan = plan_for("sm90", NORMED, {"M": 1, "K": 512})
    norm, gemm = (CUDA.show(program, plan.request.target, "sass") for program in plan.programs)
    for sass in norm, gemm:
        assert re.search(ACCESS, sass) and not re.search(ACCESS, before_the_wait(sass))
        assert "PREEXIT" in sass and ".CONSTANT" not in sass
    assert "UBLKPF" in before_the_wait(gemm)


def test_a_gemv_with_a_few_more_tiles_than_sms_does_not_crowd_onto_half_of_them():
    """Left as 144 CTAs, two to an SM, this one took 1.4 times as long on an H200."""
    plan = plan_for("sm90", linear("fp8_block", "fp8_group"), {"M": 1, "N": 9216, "K": 3072}, flagship=True)
    h200 = replace(plan.request.target, dram_bytes_per_us=4.3e6)
    assert not h200.sm_count < plans.emitted(replace(plan.request, target=h200)).tiling.ctas < 2 * h200.sm_count


def test_earlier_targets_have_no_dependent_launch():
    plan = plan_for("sm89", linear("int4_group"), {"M": 1, "N": 64, "K": 256})
    assert "griddepcontrol" not in CUDA.show(plan.programs[-1], plan.request.target, "tir")


@pytest.mark.parametrize("place", [GPU])
@pytest.mark.parametrize("rows", [1, 16, 700])
@pytest.mark.parametrize("text", [REQUANTIZING, NORMED], ids=["requantizing", "normed"])
def test_calls_that_overlap_give_the_bits_of_calls_that_wait(place, rows, text):
    """Each call reads the last one's output, and reuses the memory that the call before that has freed."""
    torch.manual_seed(0)
    kernel = kernel_on(place, text)
    first, w = (torch.randn(count, 2048, device="cuda", dtype=torch.bfloat16) for count in (rows, 2048))
    layer = kernel.prepare(w=gq.loads(USES).format("nvfp4").quantize(w) if text is NORMED else w)

    def chain(between=lambda: None):
        x = first
        for _ in range(40):
            x = layer(x)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain()
    for _ in range(5):
        graph.replay()
        torch.cuda._sleep(10**7)  # so that all of the eager calls are queued before the first starts
        assert torch.equal(chain(), expected) and torch.equal(replayed, expected)
    assert expected.isfinite().all() and expected.std() > 0.1
