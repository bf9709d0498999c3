"""How work is dealt to blocks, and what the cost model assumes of it."""

from dataclasses import replace

import pytest
import torch
from support.checking import linear
from targets.paths import with_pins
from targets.plans import plan_for

from garrison_dsl.bench.workloads import WORKLOADS
from garrison_dsl.passes.schedule.problem import problem_of
from garrison_dsl.runtime import plans


def launch_values(plan, rows, split_k, blocks):
    launched = plans.emitted(plan.request, replace(plan.tiling, split_k=split_k, ctas=blocks))
    return launched.launches.run[-1].sizes({"M": rows})


@pytest.fixture(scope="module")
def forty_tiles():
    return plan_for("sm90", with_pins(linear("int4_group"), block_m=64, block_n=64), {"M": 64, "N": 2560, "K": 8192})


@pytest.mark.parametrize("split_k", [2, 3, 6, 7, 25])
def test_no_share_crosses_a_tiles_end_if_tiles_have_as_many_blocks(forty_tiles, split_k):
    known = launch_values(forty_tiles, 64, split_k, 40 * split_k)
    starts = [block * known["$share"] + (block * known["$fraction"] >> 20) for block in range(40 * split_k + 1)]
    assert starts[::split_k] == list(range(0, 64 * 41, 64))


@pytest.mark.parametrize(("rows", "height"), [(1, 1), (40, 40), (64, 64), (65, 33), (100, 50), (4000, 64)])
def test_tiles_of_rows_are_equally_high(forty_tiles, rows, height):
    assert launch_values(forty_tiles, rows, 1, 132)["$tile_rows"] == height


@pytest.mark.parametrize("tokens", [16, 256, 1024, 4096])
def test_expected_tiles_are_those_of_random_routing(tokens):
    plan = plan_for("sm90", WORKLOADS["experts"].text, {"M": tokens, "J": 8, "E": 128, "N": 64, "K": 128})
    ids = torch.randint(128, (40, tokens * 8), generator=torch.Generator().manual_seed(0))
    counts = torch.stack([each.bincount(minlength=128) for each in ids])
    for block_m in (8, 16, 64, 128):
        drawn = (counts / block_m).ceil().sum(1).mean().item()
        expected = problem_of(plan, plan.tensor_cores).tiles(replace(plan.tiling, block_m=block_m))
        assert expected == pytest.approx(drawn, rel=0.05)


@pytest.mark.parametrize(("x", "w"), [("fp8_row", "fp8_row"), ("fp8_row", "mxfp4"), ("int8_row", "int8_group")])
def test_released_pins_at_the_limit_of_the_registers_are_still_met(x, w):
    pinned = with_pins(linear(w, x), block_m=128, block_n=128, threads=256)
    assert plan_for("sm90", pinned, {"M": 128, "N": 128, "K": 128}).tiling.mma_tiles == 2
