"""Random formats and kernels against the reference. GARRISON_SEEDS=0:300 chooses the seeds for every place."""

import random

import pytest
from support.checking import GPU, check, kernel_on, moved
from support.random_specs import draw, seeds

from garrison_dsl.tensors import random_inputs


@pytest.mark.filterwarnings("ignore:.*takes (a longer decode|the slow general kernel)")
@pytest.mark.parametrize("place", ["cpu", "sm90", GPU])
@pytest.mark.parametrize("seed", seeds(8))
def test_random_kernel(place, seed, record_property):
    case, chance = draw(seed), random.Random(seed)
    kernel = kernel_on(place, case.text)
    inputs = moved(random_inputs(kernel._ir, case.sizes, seed), place)
    prepare = case.weights if seed % 8 != 7 else ()
    outcome = check(kernel, inputs, prepare, tiling=lambda ranked: chance.choice(ranked) if ranked else None)
    record_property("path", outcome.plan.path)
