"""The C function that issues one tensor-core instruction, written from the instruction's row."""

from __future__ import annotations

from garrison_dsl.hardware.instructions import Instruction


def instruction_source(instruction: Instruction, block_m: int) -> str:
    """`gq_mma(sums, weights, rows, ...)`: `rows` is a shared-memory address for wgmma and registers otherwise."""
    total, constraint = ("int", "r") if instruction.sums_integers else ("float", "f")
    count = block_m // 2 if instruction.family == "wgmma" else 4
    outputs = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    inputs = ", ".join(f'"r"(weights[{i}])' for i in range(4))
    sums, weights = _registers(0, count), _registers(count, 4)
    opcode = instruction.opcode(block_m)
    if instruction.family == "wgmma":
        signs_and_order = "" if instruction.sums_integers else ", 1, 1" + (", 0" if instruction.bits == 16 else "")
        text = f"{opcode} {sums}, {weights}, %{count + 4}, p{signs_and_order};"
        text = f"{{.reg .pred p; setp.ne.b32 p, %{count + 5}, 0; {text}}}"
        parameters = "int rows, int accumulate"
        inputs += ', "l"(gq_matrix_descriptor(rows)), "r"(accumulate)'
    else:
        text = f"{opcode} {sums}, {weights}, {_registers(count + 4, 2)}, {sums};"
        parameters = "const uint* rows"
        inputs += ', "r"(rows[0]), "r"(rows[1])'
    return (
        f"GQ_FN void gq_mma({total}* sums, const uint* weights, {parameters}) {{\n"
        f'  asm volatile("{text}"\n    : {outputs}\n    : {inputs});\n}}'
    )


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
