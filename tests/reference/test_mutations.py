"""For every pair of carriers, right outputs pass and each kind of wrong one is caught, however long the sum.

Run with `-s`, this prints the figures of the mutation table in docs/accuracy.md.
"""

import functools
import itertools

import pytest
import torch
from support.checking import GPU, THOROUGH, check, kernel_on, linear, moved
from support.truncation import truncating_product
from support.values import format_of, normal

from garrison_dsl.hardware.targets import TARGETS
from garrison_dsl.passes.pipeline import lower_through
from garrison_dsl.plan.results import Request
from garrison_dsl.reference import Comparer, allowed_precision, compare
from garrison_dsl.tensors import QuantizedTensor, bind_arguments, random_inputs
from garrison_dsl.tensors.slots import Slots

DEPTHS = (256, 4096, 16384)
ROWS, COLUMNS, K_TILE = 16, 16, 64
NARROW = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e2m1": "float4_e2m1fn",
}
# name: target, activations, weights
PAIRS = {
    "bf16 x NF4": ("sm90", "bfloat16", "bnb4"),
    "bf16 x int4": ("sm90", "bfloat16", "int4_group"),
    "fp16 x int4": ("sm90", "float16", "int4_group"),
    "int8 x int8": ("sm90", "int8_row", "int8_row"),
    "FP8 by block": ("sm90", "fp8_group", "fp8_block"),
    "FP8 x int4": ("sm90", "fp8_row", "int4_group"),
    "NVFP4": ("sm120", "nvfp4", "nvfp4"),
}
for (x_name, x), (w_name, w) in itertools.product(NARROW.items(), repeat=2):
    if "float8" in x and "float8" in w:
        PAIRS[f"{x_name} x {w_name} by row"] = ("sm90", f"per_row({x})", f"per_row({w})")
    else:
        PAIRS[f"MX {x_name} x {w_name}"] = ("sm120", f"mx({x})", f"mx({w})")


@functools.cache
def planned(pair, depth):
    target, x, w = PAIRS[pair]
    kernel = kernel_on(target, linear(w, x))
    request = Request(kernel._ir, TARGETS[target], {"N": COLUMNS, "K": depth}, prepared=frozenset("w"))
    return kernel, lower_through(request, "unpack")


def dense(value):
    return value.dequantize() if isinstance(value, QuantizedTensor) else value


def edited(value, edit):
    """`edit` changes the codes of the core and of the scales, both flat, in place."""
    if not isinstance(value, QuantizedTensor):
        edit((value := value.clone()).view(-1), None)
        return value
    slots = Slots.unpacked(value.format._ir, value.shape, value.fields, value.device)
    slots.codes = {name: codes.clone() for name, codes in slots.codes.items()}
    edit(*list(slots.codes.values())[:2])
    return value.format.bind(slots.packed(), value.shape)


def without_a_k_tile(inputs):
    def clear(codes, scales):
        codes.view(ROWS, -1)[:, 2 * K_TILE : 3 * K_TILE] = 0

    return {**inputs, "x": edited(inputs["x"], clear)}


def with_scales_swapped(inputs):
    """The first scale, and the one whose ratio to it is nearest to 4 : 3."""
    values = list(inputs["w"].fields.values())[1].flatten().float()
    distances = (values / values[0]).log().abs()
    other = int((distances - 0.29).abs().masked_fill(distances == 0, torch.inf).argmin())

    def swap(codes, scales):
        scales[[0, other]] = scales[[other, 0]]

    return {**inputs, "w": edited(inputs["w"], swap)}


def with_a_wrong_code(inputs):
    """The first weight takes the code of a neighbour with the nearest other value."""
    values = dense(inputs["w"])[0, :16]
    other = int((values - values[0]).abs().masked_fill(values == values[0], torch.inf).argmin())

    def change(codes, scales):
        first, second = (index ^ 1 for index in (0, other)) if "absmax" in inputs["w"].fields else (0, other)
        codes[first] = codes[second]

    wrong = edited(inputs["w"], change)
    assert (dense(wrong) != dense(inputs["w"])).sum() == 1
    return {**inputs, "w": wrong}


def load(comparison):
    """Above 1 for a wrong output."""
    return max(comparison.worst, *(region.load for region in comparison.regions))


def prove(kernel, depth, precision, right, mutant, place="cpu"):
    """`right` multiplies the inputs as they are, and `mutant` those that were spoiled."""
    sizes = {"M": ROWS, "N": COLUMNS, "K": depth}
    random, exact = (moved(random_inputs(kernel._ir, sizes, exact=each), place) for each in (False, True))
    on_random, on_exact = (Comparer(kernel._ir, bind_arguments(kernel._ir, (), x), precision) for x in (random, exact))
    output = right(random)
    for comparison in (on_random(output), whole := on_exact(right(exact))):
        assert comparison.ok, comparison
    assert whole.is_exact
    holed = output.clone()
    holed[8:, 8:] = 0
    wrong = {
        "dropped K tile": on_random(mutant(without_a_k_tile(random))),
        "zeroed tile": on_random(holed),
        "swapped scales": on_random(mutant(with_scales_swapped(random))),
        "wrong code": on_exact(mutant(with_a_wrong_code(exact))),
    }
    print(f"\nK={depth}:", ", ".join(f"{name} {load(each):.2g}" for name, each in wrong.items()))
    assert [name for name, comparison in wrong.items() if not comparison.is_wrong] == []


def test_the_pairs_cover_every_pair_of_carriers():
    offered = {(each.a_type, each.b_type) for target in TARGETS.values() for each in target.instructions}
    taken = (planned(pair, DEPTHS[0])[1].tensor_cores.instruction for pair in PAIRS)
    assert {(each.a_type, each.b_type) for each in taken} == offered


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("pair", PAIRS)
def test_mutants_of_a_truncating_gemm(pair, depth):
    kernel, plan = planned(pair, depth)

    def right(inputs):
        return truncating_product(dense(inputs["x"]), dense(inputs["w"]), plan.tensor_cores.instruction).bfloat16()

    def mutant(inputs):
        return (dense(inputs["x"]).double() @ dense(inputs["w"]).double().T).bfloat16()

    prove(kernel, depth, plan.precision, right, mutant)


def compiled():
    every = list(itertools.product(PAIRS, DEPTHS))
    quick = [("bf16 x NF4", 16384), ("e4m3 x e4m3 by row", 16384)]
    yield from ((PAIRS[pair][0], pair, depth) for pair, depth in (every if THOROUGH else quick))
    on_hopper = [(pair, depth) for pair, depth in every if PAIRS[pair][0] == "sm90"]
    yield from (pytest.param("gpu", pair, depth, marks=GPU.marks) for pair, depth in on_hopper)


@pytest.mark.parametrize(("place", "pair", "depth"), list(compiled()))
def test_mutants_of_a_compiled_kernel(place, pair, depth):
    _, x, w = PAIRS[pair]
    kernel = kernel_on(place, linear(w, x))

    def run(inputs):
        return kernel.prepare(w=inputs["w"])(inputs["x"])

    first = moved(random_inputs(kernel._ir, {"M": ROWS, "N": COLUMNS, "K": depth}), place)
    prove(kernel, depth, check(kernel, first, ["w"]).plan.precision, run, run, place)


@pytest.mark.parametrize("pair", ["bf16 x NF4", "int8 x int8", "e4m3 x e4m3 by row", "MX e4m3 x e2m1"])
def test_mutants_at_the_precision_that_the_language_allows(pair):
    kernel, depth = planned(pair, DEPTHS[0])[0], DEPTHS[-1]

    def in_bfloat16(inputs):
        return (dense(inputs["x"]).bfloat16().float() @ dense(inputs["w"]).bfloat16().float().T).bfloat16()

    prove(kernel, depth, allowed_precision(kernel._ir, {"K": depth}), in_bfloat16, in_bfloat16)


def unusual(kind, depth):
    """Activations and weights whose rounding errors are not independent."""
    x, w, k = normal(ROWS, depth, seed=1), normal(COLUMNS, depth, seed=2), torch.arange(depth)
    return {
        "positive": lambda: (x.abs(), w.abs()),
        "positive activations": lambda: (x.relu(), w),
        "constant activations": lambda: (torch.full_like(x, 0.7), w),
        "constant": lambda: (torch.full_like(x, 0.7), torch.full_like(w, 0.3)),
        "slightly positive": lambda: (x + 0.5, w + 0.3),
        "equal rows": lambda: (x[:1].expand_as(x), w),
        "equal rows and columns": lambda: (x[1:2].expand_as(x), w[:1].expand_as(w)),
        "a matrix times itself": lambda: (w, w),
        "outliers": lambda: (x * (1 + 300 * (k % 128 == 5)), w),
        "outliers among positives": lambda: (x.abs().where(k % 128 != 0, 3000 * x), w.abs()),
        "periodic": lambda: (((k + k[:ROWS, None]) % 6 - 2.5) * 0.3, ((k * k[1 : COLUMNS + 1, None]) % 9 - 4) * 0.7),
    }[kind]()


UNUSUAL = (
    *("positive", "positive activations", "constant activations", "constant", "slightly positive", "equal rows"),
    *("equal rows and columns", "a matrix times itself", "outliers", "outliers among positives", "periodic"),
)


def stored(pair, x, w):
    return {
        name: values.to(getattr(torch, format)) if hasattr(torch, format) else format_of(format).quantize(values)
        for name, format, values in zip("xw", PAIRS[pair][1:], (x, w))
    }


@pytest.mark.parametrize("depth", [256, 16384])
@pytest.mark.parametrize("pair", ["bf16 x int4", "e4m3 x e4m3 by row", "MX e4m3 x e2m1"])
def test_truncation_on_unusual_inputs_is_not_refused(pair, depth):
    _, x, w = PAIRS[pair]
    kernel, plan = kernel_on("cpu", linear(w, x, "float32")), planned(pair, depth)[1]
    for kind in UNUSUAL:
        inputs = stored(pair, *unusual(kind, depth))
        output = truncating_product(dense(inputs["x"]), dense(inputs["w"]), plan.tensor_cores.instruction).float()
        comparison = compare(kernel._ir, bind_arguments(kernel._ir, (), inputs), output, plan.precision)
        assert comparison.ok, f"{kind}: {comparison}"


@pytest.mark.parametrize(
    ("place", "pair"),
    [("sm90", "bf16 x NF4"), *(pytest.param("gpu", pair, marks=GPU.marks) for pair in list(PAIRS)[:8])],
)
def test_a_compiled_kernel_on_unusual_inputs_is_not_refused(place, pair):
    _, x, w = PAIRS[pair]
    kernel = kernel_on(place, linear(w, x))
    for kind in UNUSUAL:
        check(kernel, moved(stored(pair, *unusual(kind, DEPTHS[-1])), place), ["w"])
