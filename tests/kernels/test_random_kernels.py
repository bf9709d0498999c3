"""Random formats and kernels against the reference. GARRISON_SEEDS=0:300 chooses the seeds for every place."""

import random

import pytest
from support.checking import GPU, check_random
from support.random_specs import draw, seeds


@pytest.mark.filterwarnings("ignore:.*takes (a longer decode|the slow SIMT kernel)")
@pytest.mark.parametrize("place", ["cpu", "sm90", GPU])
@pytest.mark.parametrize("seed", seeds(8))
def test_random_kernel(place, seed, record_property):
    def any_tiling(ranked):
        return random.Random(seed).choice(ranked) if ranked else None

    case = draw(seed)
    outcome = check_random(place, case.text, case.sizes, case.weights if seed % 3 != 1 else (), seed, any_tiling)
    record_property("path", outcome.plan.path)
