"""The emulator notices when generated source is broken on purpose. The same kernels pass in test_target_values.py."""

import re
from dataclasses import replace

import pytest
from support.checking import check_random, linear
from targets.paths import PAIRS, SIZES, chosen

from garrison_dsl import Error
from garrison_dsl.backends import CUDA
from garrison_dsl.emulation import cuda
from garrison_dsl.runtime.machine import Machine

WRONG_VALUES = "block_m="  # `check` names the tiling


def call_of(name):
    return rf"\bgq_{name}\(.*\);", ";"


def without_wait(number):
    """The waits are numbered as they come in the source."""
    return rf"gq_mbarrier_wait\(.*phase_{number}\);", ";"


# name: target, pair, a pattern and its replacement, the complaint
MUTATIONS = {
    "no wait for a stage": ("sm80", "fp16", call_of("mbarrier_wait"), f"{WRONG_VALUES}|arrivals"),
    "no barrier after set-up": ("sm120", "mxfp4", call_of("sync_block"), "not initialized"),
    "no wait for the launch before": ("sm120", "mxfp4", call_of("griddepcontrol_wait"), "before griddepcontrol.wait"),
    "no wait for the decoders": ("sm100", "bf16", without_wait(2), f"shared memory changed while|{WRONG_VALUES}"),
    "no wait for the sums": ("sm100", "bf16", without_wait(6), "unfinished instruction|deadlock"),
    "no wait for loads": ("sm100", "bf16", call_of("tcgen05_wait_ld"), "with no wait and fence"),
    "no fence before a barrier": (
        "sm100",
        "bf16",
        call_of("tcgen05_fence_before_thread_sync"),
        "fence::before_thread_sync",
    ),
    "no fence after a barrier": (
        "sm100",
        "bf16",
        call_of("tcgen05_fence_after_thread_sync"),
        "fence::after_thread_sync",
    ),
    "leaked columns": ("sm100", "bf16", call_of("tcgen05_dealloc"), "without freeing"),
    "FP4 not shifted": (
        "sm120",
        "fp4 x fp8",
        (r"gq_ldmatrix_x4_b4x16_p64\(\(&\((\w+\[0\]).*;", r"\g<0> \1 >>= 2;"),
        "stray bits",
    ),
    "the wrong chunk of FP4": ("sm120", "fp4 x fp8", (r"\) \* \(int64_t\)8\)", ") * (int64_t)0)"), WRONG_VALUES),
    "the wrong bytes of a word": ("sm120", "mxfp4", (r"\{%10\}, \{0, 0\}", "{%10}, {2, 0}"), WRONG_VALUES),
    "the wrong swizzle": (
        "sm100",
        "mxfp4",
        (r"descriptor\(b, 64\)", "descriptor(b, 128)"),
        f"{WRONG_VALUES}|shared memory changed while",
    ),
    "NVFP4's scales taken for powers of two": (
        "sm100",
        "nvfp4",
        (r" \| scale_id << 4", r" | 1 << 23\g<0>"),
        WRONG_VALUES,
    ),
    "the wrong byte of scales": ("sm100", "mxfp8 x mxfp4", (r" \| scale_id << 29", ""), WRONG_VALUES),
}


# name: a pattern and its replacement, the complaint
OF_A_PAIR = {
    "no wait for free accumulators": (without_wait(4), f"unfinished instruction|deadlock|{WRONG_VALUES}"),
    "no wait for the other CTA's stage": (without_wait(5), "shared memory changed while"),
    "a commit for one CTA": (("gq_tcgen05_commit_pair", "gq_tcgen05_commit"), "differ in their .cta_group"),
    "both halves from the same rows": ((r"blockIdx.x\) & 1\) \* 64", "0))"), WRONG_VALUES),
    "columns freed under the other CTA": (
        (r"gq_mbarrier_wait\(.*, 0\);", ";"),
        "has freed|has ended|no wait and fence",
    ),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_broken_source_is_caught(name, monkeypatch):
    target, pair, (pattern, replacement), complaint = MUTATIONS[name]
    break_source(monkeypatch, pattern, replacement)
    x, w = PAIRS[pair]
    with pytest.raises((Error, AssertionError), match=complaint):
        check_random(target, linear(w, x), SIZES)


@pytest.mark.parametrize(
    ("target", "name"), chosen((("sm100", each) for each in OF_A_PAIR), sm100=["columns freed under the other CTA"])
)
def test_a_broken_pair_of_ctas_is_caught(target, name, monkeypatch):
    (pattern, replacement), complaint = OF_A_PAIR[name]
    break_source(monkeypatch, pattern, replacement)

    def paired(tilings):
        return next(each for each in tilings if each.is_pair and each.block_m == 128)

    with pytest.raises((Error, AssertionError), match=complaint):
        check_random(target, linear("mxfp4", "mxfp4"), {"M": 100, "N": 768, "K": 256}, tiling=paired)


def break_source(monkeypatch, pattern, replacement):
    def load_broken(machine, program):
        source = CUDA.source(program, machine.target)
        if program.name == "gemm":
            text, count = re.subn(pattern, replacement, source.text)
            if not count:
                pytest.fail(f"the source no longer holds {pattern}")
            source = replace(source, text=text)
        return cuda.load(program, source, machine.target.capability * 10, machine.target.has_dependent_launch)

    monkeypatch.setattr(Machine, "load", load_broken)
