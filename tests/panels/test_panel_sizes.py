"""Panels stay near the stored size: a grid's rows are gathered, and narrow scales share bytes."""

import pytest
from support.checking import THOROUGH, USES, check, linear
from support.processors import kernel_for, packing, planned

import garrison_dsl as gq
from garrison_dsl.language import library
from garrison_dsl.passes.explanation import explain
from garrison_dsl.passes.weight_sizes import weight_bits
from garrison_dsl.runtime.reversal import reversal_of
from garrison_dsl.tensors import random_inputs

pytestmark = pytest.mark.filterwarnings("error")
GGUF = [each.name for each in library() if each.is_format and each.qualified_name.startswith("std.gguf")]
OWN = f"""
let pair_grid: int3[c < 7, e < 2] = {[number * 3 % 7 - 3 for number in range(14)]}
let real_grid: float16[c < 256, e < 8] = {[0.37 * (number * number // 5 % 4) - 0.5 for number in range(2048)]}
"""
OWN += """
format pairs[n, k] { c: uint3[n, k // 2]; s: float16[n, k // 64]; decode s * pair_grid[min(c, 6), k % 2] }
format reals[n, k] {
  c: uint8[n, k // 8]; neg: uint1[n, k]; s: uint2[n, k // 16]
  decode exp2(s) * real_grid[c, k % 8] * (1 - 2 * neg)
}
format narrow_fields[n, k] {
  q: uint2[n, k]; z: uint2[n, k // 16]; s: uint1[n, k // 64]; decode (1.5 + 0.25 * s) * (q - z)
}
format rounded_steps[n, k] {
  c: uint8[n, k // 8]; s: float16[n, k // 64]; decode s * ((real_grid[c, k % 8] * 0.1 + 0.7) * 0.3 - 0.2)
}
format guarded_scale[n, k] { q: int4[n, k]; s: uint4[n, k // 16]; decode q * where(s == 0, 0, 1 / s) }
"""
EVERY = [(p, x, w) for p in ("cpu", "metal") for x in ("bfloat16", "q8_0") for w in ("pairs", "reals", "narrow_fields")]
QUICK = [("cpu", "q8_0", "pairs"), ("cpu", "bfloat16", "reals"), ("metal", "bfloat16", "reals")]
QUICK += [("cpu", "q8_0", "narrow_fields")]


def text_of(w, x="bfloat16"):
    return linear(w, x, "float32", USES + OWN)


@pytest.mark.parametrize("name", GGUF if THOROUGH else ["q2_k", "iq2_xs", "iq1_m", "gguf_nvfp4"])
def test_a_prepared_weight_is_near_its_stored_size_and_needs_nothing_beside_it(name):
    plan = planned(packing("cpu"), text_of(name))
    bits, packed_bits = weight_bits(plan), plan.panels.packings[0].packed_tile_bytes * 8 / (32 * 128)
    assert bits.prepared == packed_bits <= (2.125 if name == "tq1_0" else 1.1 * bits.stored)
    assert not reversal_of((plan.request,), "w").gaps["blocks"].places


@pytest.mark.parametrize(("place", "x", "w"), EVERY if THOROUGH else QUICK)
def test_a_users_own_grid_or_narrow_fields(place, x, w):
    kernel = kernel_for(packing(place), text_of(w, x))
    for rows in (2, 11):
        plan = check(kernel, random_inputs(kernel._ir, {"M": rows, "N": 40, "K": 320}), "w").plan
        assert weight_bits(plan).prepared < 1.15 * weight_bits(plan).stored
        assert ("grid" in explain(plan).partition("recipe:")[2].splitlines()[0]) == (w != "narrow_fields")


@pytest.mark.parametrize("w", ["rounded_steps", "guarded_scale"])
def test_a_table_holds_what_the_format_computes(w):
    """In the first, float64 gives other values than float32. In the second, a branch that is not taken divides by 0."""
    kernel = kernel_for(packing("cpu"), text_of(w))
    assert check(kernel, random_inputs(kernel._ir, {"M": 2, "N": 40, "K": 256}), "w").plan.panels


def test_a_wrong_index_of_a_grid_fails_the_check():
    kernel = kernel_for(packing("cpu"), text_of("iq2_xs", "q8_0"))
    inputs = random_inputs(kernel._ir, {"M": 2, "N": 32, "K": 256}, exact=True)
    prepared = kernel.prepare(w=inputs["w"])
    plan = check(kernel, inputs, prepared=prepared).plan
    prepared.tensors["w"]._packs.values["$packed0"][plan.panels.packings[0].field_offsets[0] // 4] ^= 0x01010101
    with pytest.raises(gq.Error, match="is wrong"):
        prepared.check(prepared(inputs["x"]), inputs["x"])
