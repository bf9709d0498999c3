"""The C function that issues one tensor-core instruction, written from the instruction's row."""

from __future__ import annotations

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.ir.types import BFLOAT16, E4M3, E5M2, FLOAT16, INT8

# How tcgen05's instruction descriptor names an operand's type, within a kind.
_FORMAT_CODES = {FLOAT16: 0, BFLOAT16: 1, E4M3: 0, E5M2: 1, INT8: 1}


def instruction_source(instruction: Instruction, block_m: int) -> str:
    write = {"mma": _mma, "wgmma": _wgmma, "tcgen05": _tcgen05}[instruction.family]
    parameters, text, outputs, inputs = write(instruction, block_m)
    return f'GQ_FN void gq_mma({parameters}) {{\n  asm volatile("{text}"\n    : {outputs}\n    : {inputs});\n}}'


def descriptor(instruction: Instruction, block_m: int) -> int:
    """tcgen05's description of a product of 128 by `block_m`, both operands dense along the sum."""
    types = _FORMAT_CODES[instruction.a_type] << 7 | _FORMAT_CODES[instruction.b_type] << 10
    shape = block_m // 8 << 17 | 128 // 16 << 24
    if instruction.scale:
        return types | shape | 1 << 23  # scales are E8M0
    return types | shape | (2 if instruction.sums_integers else 1) << 4  # the sums' type


def _mma(instruction: Instruction, block_m: int) -> tuple[str, str, str, str]:
    parameters, outputs, inputs = _from_registers(instruction, 4)
    text = f"{instruction.opcode()} {_vector(0, 4)}, {_vector(4, 4)}, {_vector(8, 2)}, {_vector(0, 4)}"
    parameters, inputs = parameters + ", const uint* rows", inputs + ', "r"(rows[0]), "r"(rows[1])'
    if instruction.scale:
        text += ", {%10}, {0, 0}, {%11}, {0, 0}"
        parameters += ", uint weight_scales, uint row_scales"
        inputs += ', "r"(weight_scales), "r"(row_scales)'
    return parameters, text + ";", outputs, inputs


def _wgmma(instruction: Instruction, block_m: int) -> tuple[str, str, str, str]:
    count = block_m // 2
    parameters, outputs, inputs = _from_registers(instruction, count)
    signs_and_order = "" if instruction.sums_integers else ", 1, 1" + (", 0" if instruction.bits == 16 else "")
    text = f"{instruction.opcode(block_m)} {_vector(0, count)}, {_vector(count, 4)}, %{count + 4}, p{signs_and_order};"
    inputs += ', "l"(gq_matrix_descriptor(rows)), "r"(accumulate)'
    return parameters + ", int rows, int accumulate", _predicated(text, count + 5), outputs, inputs


def _tcgen05(instruction: Instruction, block_m: int) -> tuple[str, str, str, str]:
    parameters, described, scales = (
        "int sums, int weights, int rows, int accumulate",
        hex(descriptor(instruction, block_m)),
        "",
    )
    if instruction.scale:
        parameters += ", int weight_scales, int row_scales, int byte"
        described += " | byte << 4 | byte << 29"
        scales = ', "r"(weight_scales), "r"(row_scales)'
    text = f"{instruction.opcode()} [%0], %1, %2, %3, {'[%5], [%6], ' * bool(scales)}p;"
    operands = '"l"(gq_tile_descriptor(weights)), "l"(gq_tile_descriptor(rows))'
    return (
        parameters,
        _predicated(text, 4),
        "",
        f'"r"(sums), {operands}, "r"({described}), "r"(accumulate){scales} : "memory"',
    )


def _from_registers(instruction: Instruction, count: int) -> tuple[str, str, str]:
    total, constraint = ("int", "r") if instruction.sums_integers else ("float", "f")
    outputs = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    return f"{total}* sums, const uint* weights", outputs, ", ".join(f'"r"(weights[{i}])' for i in range(4))


def _predicated(text: str, operand: int) -> str:
    return f"{{.reg .pred p; setp.ne.b32 p, %{operand}, 0; {text}}}"


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
