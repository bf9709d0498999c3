"""A summed size that leads every argument is read at run time, so a weight gradient compiles a few times at most."""

from dataclasses import replace

import pytest
import torch
from support.checking import USES, cases, check, kernel_on, linear, moved, new_memory_full_of_nan

from garrison_dsl.runtime import plans, records
from garrison_dsl.tensors import random_inputs


def gradient(a=None, b=None, x="bfloat16", dw="float32"):
    head = f"{USES}kernel f(dy: bfloat16[T, N], x: {x}[T, K]) -> dw: {dw}[N, K]"
    if a is None:
        return head + "{ dw[n, k] = sum[t](dy[t, n] * x[t, k]) }"
    lets = f"let a: {a}[n, t] = dy[t, n]; let b: {b or a}[k, t] = x[t, k]"
    return f"{head} {{ {lets}; dw[n, k] = sum[t](a[n, t] * b[k, t]) }}"


GRADIENTS = {
    "plain": gradient(),
    "fp8_group": gradient("fp8_group"),
    "fp8_row": gradient("fp8_row"),
    "fp8_block": gradient("fp8_group", "fp8_block"),
    "int8_row": gradient("int8_row"),
    "mxfp8": gradient("mxfp8"),
    "mxfp4": gradient("mxfp4"),
    "nvfp4": gradient("nvfp4"),
    "saved in mxfp4": gradient(x="mxfp4"),
    "saved in fp8_row": gradient(x="fp8_row"),
}


def inputs_of(kernel, tokens, place, **options):
    return moved(random_inputs(kernel._ir, {"T": tokens, "N": 24, "K": 96}, **options), place)


def plan_at(kernel, tokens):
    return kernel._in_place._plan(kernel._in_place._bind((), inputs_of(kernel, tokens, "cpu")))


def check_lengths(place, name, lengths):
    """All with the tiling of the longest, so that one set of binaries must serve them."""
    kernel, plans = kernel_on(place, GRADIENTS[name]), []

    def same(ranked):
        return next(each for each in ranked if not plans or each.compiled == plans[0].tiling.compiled)

    for tokens in sorted(lengths, reverse=True):
        for exact in (False, True):
            with new_memory_full_of_nan():
                plans.append(check(kernel, inputs_of(kernel, tokens, place, exact=exact), tiling=same).plan)
    assert plans[0].request.open_sum and len({plan.programs for plan in plans}) == 1


@pytest.mark.parametrize(("place", "name"), cases(list(GRADIENTS), ["fp8_group"], ["sm90", "sm80"]))
def test_ragged_lengths(place, name):
    check_lengths(place, name, (1, 77, 129, 1203))


@pytest.mark.parametrize(("place", "name"), cases(list(GRADIENTS), ["fp8_row"], ["sm90"]))
def test_aligned_lengths(place, name):
    check_lengths(place, name, (16, 144, 1200))


@pytest.mark.parametrize(("place", "name"), cases(list(GRADIENTS), ["plain"], ["sm90"]))
def test_whole_k_tiles(place, name):
    check_lengths(place, name, (128, 384, 1280))


@pytest.mark.parametrize(("place", "name"), cases(["plain", "int8_row"], (), ["sm90"]))
def test_long_sums(place, name):
    check_lengths(place, name, (2**17 + 3, 2**17 + 301))


@pytest.mark.parametrize(("place", "name"), cases(["plain", "fp8_group"], ["plain"], ["sm90"]))
def test_no_tokens_give_zeros(place, name):
    kernel = kernel_on(place, GRADIENTS[name])
    assert torch.equal(kernel(**inputs_of(kernel, 0, place)).cpu(), torch.zeros(24, 96))


@pytest.mark.parametrize("name", ["plain", "fp8_group", "fp8_row"])
@pytest.mark.parametrize("tokens", [1001, 4000, 8192])
def test_the_plan_is_the_one_for_the_length_at_hand(name, tokens):
    opened = plan_at(kernel_on("sm90", GRADIENTS[name]), tokens)
    fixed = plans.emitted(replace(opened.request, open_sum=None))
    assert (opened.tiling, opened.precision) == (fixed.tiling, fixed.precision)
    assert records.Key.of("H100", opened) == records.Key.of("H100", fixed)
    routes = [
        (*map(str, plan.a_plans + plan.b_plans), *(each.name for each in plan.programs)) for plan in (opened, fixed)
    ]
    assert routes[0] == routes[1] and opened.programs != fixed.programs


def test_int32_accumulators_are_promoted_only_where_they_could_overflow():
    kernel = kernel_on("sm90", GRADIENTS["int8_row"])
    assert [plan_at(kernel, tokens).tensor_cores.promotion for tokens in (2**17 - 1, 2**17)] == [None, 128]


@pytest.mark.parametrize(
    ("place", "text", "words"),
    [
        ("sm90", gradient(), "T is read at run time: these binaries serve every multiple of 128 up to 131071"),
        ("sm90", linear("bfloat16"), "each K compiles anew: it is the length of the rows of 'x'"),
        ("sm90", gradient(x="float32"), "each T compiles anew: only the tensor-core kernel"),
        ("cpu", gradient(), "each T compiles anew: only the tensor-core kernel"),
    ],
    ids=["open", "rows", "simt", "cpu"],
)
def test_explain_says_whether_the_size_is_compiled_in(place, text, words):
    kernel = kernel_on(place, text)
    assert words in kernel.explain(**random_inputs(kernel._ir, dict.fromkeys(kernel._ir.sizes, 128)))


def test_a_prepared_argument_fixes_the_size():
    kernel = kernel_on("cpu", gradient())
    inputs = inputs_of(kernel, 77, "cpu")
    assert "summed size" not in kernel.prepare(x=inputs["x"]).explain(inputs["dy"])
