"""Reading what nvdisasm prints."""

import re

import pytest

from garrison_dsl import Error
from garrison_dsl.toolchain.tools import cuda_tool


def _has_tools():
    try:
        return all(map(cuda_tool, ("nvcc", "nvdisasm")))
    except Error:
        return False


needs_assembler = pytest.mark.skipif(not _has_tools(), reason="needs nvcc and nvdisasm")


def instructions(sass):
    """(opcode, operands) pairs, in the order of their addresses."""
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([\w.]+)\s*(.*?)\s*;", sass)


def opcodes(sass):
    return {opcode for opcode, _ in instructions(sass)}


def spills(sass):
    return {opcode for opcode in opcodes(sass) if opcode.startswith(("STL", "LDL"))}


def early_uses_of_sums(sass):
    """The instructions that touch a wgmma's sums before the wait that retires every wgmma."""
    in_flight, early = set(), []
    for opcode, operands in instructions(sass):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if shape := re.match(r"[HQI]GMMA\.64x(\d+)x", opcode):
            # With RZ for its sums, a wgmma only closes a group.
            if not operands.startswith("RZ"):
                in_flight.update(range(registers[0], registers[0] + int(shape[1]) // 2))
        elif (opcode, operands) == ("WARPGROUP.DEPBAR.LE", "gsb0, 0x0"):
            in_flight.clear()
        elif in_flight.intersection(registers):
            early.append(f"{opcode} {operands}")
    return early
