"""The CPU template decodes small codes with shuffles where they lie together, and one by one where they do not."""

import shutil

import pytest
from support.checking import USES, check_random, linear, source_of

SIZES = {"M": 5, "N": 24, "K": 576}


def looks_up(outcome):
    return "gq_look_up_lanes(" in source_of(outcome.plan)


@pytest.mark.parametrize(
    ("format", "length", "shuffled"),
    [("bnb4", 576, True), ("gptq(2)", 640, True), ("per_row(int3)", 803, True), ("awq", 256, False)],
)
def test_small_codes(format, length, shuffled):
    assert looks_up(check_random("cpu", linear(format), {**SIZES, "K": length})) == shuffled


def test_a_row_with_no_expert_reads_no_codes():
    text = f"""{USES} kernel f(x: float32[M, K], ids: int32[M], w: mxfp4[E, N, K]) -> y: float32[M, N] {{
      y[m, n] = sum[k](x[m, k] * w[ids[m] * 1000000 - 1000000, n, k]) }}"""
    assert looks_up(check_random("cpu", text, {**SIZES, "M": 16, "E": 3}))


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_the_header_suits_clang(tmp_path):
    from garrison_dsl.toolchain.tools import INCLUDE_DIR, run_tool

    source = """#include "garrison/cpu.h"
    #include <stdio.h>
    int main() {
      float table[16], row[8], columns[32] = {}, totals[4] = {};
      for (int i = 0; i < 16; ++i) table[i] = 10 * i, columns[i % 4 * 9] = 1;
      uint8_t codes[] = {0x21, 0xf3, 0x65, 0x87};
      gq_look_up_lanes(row, table, codes, 0, 4, 4, 0, 12, 8, 20, 16, 28, 24);
      gq_dot_1x4(totals, 4, row, columns, 8, 8);
      printf("%g %g %g %g", totals[0], totals[1], totals[2], totals[3]);
    }"""
    run_tool(["clang++", "-std=c++17", "-w", f"-I{INCLUDE_DIR}", "-xc++", "-", "-o", str(tmp_path / "main")], source)
    assert run_tool([str(tmp_path / "main")]) == "20 10 150 30"
