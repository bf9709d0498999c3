"""What the loops over K tiles hold in SASS, for every CUDA target and pair of carriers, at a large size."""

import itertools
import re

import pytest
from support.checking import linear
from targets.paths import OPCODES, PAIRS, chosen
from targets.plans import plan_for
from targets.sass import innermost_loops, instructions, main_loop, needs_assembler, opcodes, spills

from garrison_dsl.backends import CUDA

LARGE = {"M": 4096, "N": 4096, "K": 4096}
ELEMENTS = {
    "E4M3": "float8_e4m3fn",
    "E5M2": "float8_e5m2",
    "E2M1": "float4_e2m1fn",
    "E2M3": "float6_e2m3fn",
    "E3M2": "float6_e3m2fn",
}
FP8 = ("E4M3", "E5M2")


def narrow_paths():
    """Every pair of narrow carriers that a target has, with MX scales and with none."""
    for (x, w), scaled in itertools.product(itertools.product(ELEMENTS, repeat=2), (False, True)):
        name, mx = f"{x} x {w}" + (", MX" if scaled else ""), "mx" if scaled else "per_row"
        formats, both = (f"{mx}({ELEMENTS[x]})", f"{mx}({ELEMENTS[w]})"), {x, w}
        if both == {"E2M1"}:
            continue  # PAIRS has it
        yield "sm120", name, formats, f"QMMA.SF.16832.F32.{w}.{x}.E8" if scaled else f"QMMA.16832.F32.{w}.{x}"
        if both <= {*FP8, "E2M1"}:
            yield "sm100", name, formats, "UTCQMMA"
        if both <= {*FP8} and not scaled:
            yield "sm89", name, formats, f"QMMA.16832.F32.{w}.{x}"
            yield "sm90", name, formats, "QGMMA"


_HOPPER = {"bf16": "HGMMA", "fp16": "HGMMA", "int8": "IGMMA", "int8 by group": "IGMMA", "fp8 by block": "QGMMA"}
# (target, name): the formats of x and w, the MMA, and whether w is prepared
PATHS = {
    **{(target, name): (formats, opcode, True) for target, name, formats, opcode in narrow_paths()},
    **{
        (target, pair): (PAIRS[pair], opcode, True)
        for target, of_target in {**OPCODES, "sm90": _HOPPER}.items()
        for pair, opcode in of_target.items()
    },
    **{
        (target, f"{pair}, as stored"): (PAIRS[pair], OPCODES[target][pair], False)
        for target in ("sm100", "sm120")
        for pair in ("fp8 by row", "fp8 by block", "fp4 x fp4", "fp8 x fp4", "fp4 x fp8", "mxfp8", "mxfp4", "nvfp4")
    },
}
QUICK = {"sm80": ["bf16"], "sm100": ["bf16", "nvfp4"], "sm120": ["nvfp4, as stored", "fp4 x fp4, as stored"]}


# The most other instructions for each MMA, by family and by what the loop has to do. docs/targets.md states them.
BUDGETS = {
    "mma": {"nothing": 1.5, "decode": 4, "block scales": 8, "promote": 7, "promote often": 28},
    "wgmma": {"nothing": 30, "decode": 30, "promote": 110},
    "tcgen05": {"nothing": 24, "decode": 65, "block scales": 65, "promote": 110},
}


def budget(stage):
    work = "decode" if stage.recipes[0].cost or "unpacked" in stage.a.mma_dtype else "nothing"
    work = "block scales" if stage.instruction.scale else work
    work = {None: work, 128: "promote"}.get(stage.promotion, "promote often")
    return BUDGETS[stage.instruction.family][work]


def allowed_loads(stage, has_tma, formats):
    """By cp.async: 16 bytes, 8 of FP4 that is padded, or a word of scales. Into registers: words of scales, ahead."""
    allowed = {"LDGSTS.E.BYPASS.128"}
    if any("unpacked" in each.mma_dtype for each in (stage.a, stage.products[0].b)):
        allowed.add("LDGSTS.E.64")
    if stage.a.scales or stage.recipes[0].scales:
        are_words = stage.instruction.scale or "fp8_group" in formats
        allowed |= {"LDGSTS.E"} if are_words and not has_tma else {"LDG.E", "LDG.E.64"}
    return allowed


def global_loads(loops):
    return {opcode for loop in loops for opcode in opcodes(loop) if re.match(r"LDG|LD\b", opcode)}


def others_for_each_mma(loops):
    issued = [opcode for loop in loops for opcode, _ in instructions(loop) if opcode != "NOP"]
    multiplies = sum("MMA" in opcode for opcode in issued)
    return (len(issued) - multiplies) / multiplies


@needs_assembler
@pytest.mark.parametrize(("target", "name"), chosen(PATHS, **QUICK))
def test_the_main_loop(target, name):
    (x, w), opcode, is_prepared = PATHS[target, name]
    plan = plan_for(target, linear(w, x), LARGE, prepared="w" if is_prepared else "", flagship=True)
    program = plan.programs[-1]
    sass, stage = CUDA.show(program, plan.request.target, "sass"), program.stage
    multiplying, loading = [main_loop(sass)], innermost_loops(sass, "LDGSTS|UBLKCP|UTMALDG")
    if stage.tmem:  # other warps than the one that multiplies decode and promote
        multiplying += innermost_loops(sass, "STSM|LDTM" if stage.promotion else "STSM")

    assert {re.sub(r"(?<=GMMA).*|\.2CTA", "", each) for each in opcodes(sass) if "MMA" in each} == {opcode}
    assert loading
    assert not spills("\n".join(multiplying + loading))
    assert not global_loads(multiplying) - (set() if stage.tiling.producers else global_loads(loading))
    assert global_loads(loading) <= allowed_loads(stage, plan.request.target.has_tma, (x, w))
    assert others_for_each_mma(multiplying) <= budget(stage)
    if target == "sm120" and not is_prepared:
        assert len(plan.programs) == 1 and stage.tiling.as_stored
        # Each operand's codes come by ldmatrix, so it takes more of those than A alone would.
        assert multiplying[0].count("LDSM") > stage.tiling.block_m * stage.instruction.bits // 32


def test_narrow_loads_and_idle_work_are_found():
    sass = """
        /*0000*/      LDG.E.U16 R2, [R8] ;
.L_x_0:
        /*0010*/  @!P1 BRA `(.L_x_2) ;
.L_x_1:
        /*0020*/      HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0030*/      NOP ;
        /*0040*/  @P0 BRA `(.L_x_0) ;
        /*0050*/      EXIT ;
.L_x_2:
        /*0060*/      LDG.E.U8 R2, [R8] ;
        /*0070*/      BRA `(.L_x_1) ;"""
    assert global_loads([main_loop(sass)]) == {"LDG.E.U8"}
    assert others_for_each_mma([main_loop(sass)]) == 4
