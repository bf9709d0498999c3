"""The whole standard library, and random specs, on every CUDA target. GARRISON_THOROUGH turns most of them on."""

import itertools
import random

import pytest
from support.checking import USES, check, check_random, kernel_on, linear
from support.random_specs import draw
from targets.paths import UNTRIED, chosen

from garrison_dsl.language import library
from garrison_dsl.tensors import random_inputs

FORMATS = [entry.name for entry in library() if entry.is_format and entry.instantiable]


@pytest.mark.parametrize("x", ["bfloat16", "mxfp8"])
@pytest.mark.parametrize(("target", "w"), chosen(itertools.product((*UNTRIED, "sm90"), FORMATS), sm120=["q4_0"]))
def test_library_format(target, w, x):
    text = linear(w, x, uses=f"{USES}use std.ct; use std.bitnet")
    assert check_random(target, text, {"M": 19, "N": 136, "K": 512}).plan.path == "tensor-core"


@pytest.mark.filterwarnings("ignore:.*takes (a longer decode|the slow SIMT kernel)")
@pytest.mark.parametrize(("target", "seed"), chosen(itertools.product(UNTRIED, range(25)), sm100=[0]))
def test_random_spec(target, seed):
    case, chance = draw(seed), random.Random(seed)
    kernel = kernel_on(target, case.text)
    inputs = random_inputs(kernel._ir, case.sizes, seed)
    check(kernel, inputs, case.weights, tiling=lambda ranked: chance.choice(ranked) if ranked else None)
