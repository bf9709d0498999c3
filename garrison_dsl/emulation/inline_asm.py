"""Rewrites the inline PTX of preprocessed CUDA source as calls of the instructions' models."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from garrison_dsl.emulation.models import Unmodelled, model_call
from garrison_dsl.errors import error

_STRING = r'"(?:[^"\\]|\\.)*"'
_STATEMENT_OR_STRING = re.compile(rf"{_STRING}|\b(?P<asm>asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
_PUNCTUATION = re.compile(rf"{_STRING}|[()\[\]{{}},:?]")
_CONSTRAINED_TYPES = {"h": "b16", "r": "b32", "f": "b32", "l": "b64", "d": "b64"}
_DECLARATION = re.compile(r"\.reg\s*\.(?:pred|[busf](16|32|64|128))\s+([\w\s,]+)")
_INSTRUCTION = re.compile(r"(?:@(!?\w+)\s+)?(\S+)\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Operand:
    constraint: str
    expression: str


def translate_asm(source: str, arch: int) -> str:
    """A statement with no model fails when it is run, since headers define more than any one kernel uses."""
    pieces, copied = [], 0
    for match in _STATEMENT_OR_STRING.finditer(source):
        if match["asm"]:
            end = next((place for place, mark in _outer_marks(source, match.end()) if mark == ")"), None)
            if end is None:
                raise error("an asm statement is never closed", "correct the kernel's source")
            pieces += [source[copied : match.start()], _statement(source[match.end() : end], arch)]
            copied = end + 1
    return "".join(pieces) + source[copied:]


def _outer_marks(text: str, start: int = 0) -> Iterator[tuple[int, str]]:
    """The punctuation outside strings and brackets, with any bracket that closes one opened before `start`."""
    depth = 0
    for match in _PUNCTUATION.finditer(text, start):
        mark = match[0]
        if mark in "([{":
            depth += 1
        elif depth == 0:
            yield match.start(), mark
        elif mark in ")]}":
            depth -= 1


def _split(text: str, separator: str) -> list[str]:
    cuts = [-1, *(place for place, mark in _outer_marks(text) if mark == separator), len(text)]
    return [text[before + 1 : after].strip() for before, after in zip(cuts, cuts[1:])]


def _statement(inside: str, arch: int) -> str:
    literals, *sections = _split(inside, ":")
    text = re.sub(r"\\[nt]", " ", "".join(literal[1:-1] for literal in re.findall(_STRING, literals)))
    try:
        operands = [_operand(item) for section in sections[:2] for item in _split(section, ",") if item]
        steps = [_step(step, arch) for step in _steps(text)]
        read_later = _registers_of_wgmma(text)
        bindings = [_binding(number, operand, number in read_later) for number, operand in enumerate(operands)]
    except Unmodelled as reason:
        return f'ptx::fail("%s", {json.dumps(str(reason))})'
    return f"do {{ {' '.join(bindings)} {{ using namespace ptx; b64 ptx_sink; {' '.join(steps)} }} }} while (0)"


def _operand(text: str) -> Operand:
    if match := re.fullmatch(r'"([=+]?[hrfld]|n)"\s*(\(.*\))', text, re.DOTALL):
        return Operand(match[1], match[2])
    raise Unmodelled(f"the asm operand {text} has no model")


def _registers_of_wgmma(text: str) -> set[int]:
    vectors = [vector for step in re.findall(r"wgmma\.mma_async[^;]*", text) for vector in re.findall("{.*?}", step)]
    return {int(number) for vector in vectors for number in re.findall(r"%(\d+)", vector)}


def _binding(number: int, operand: Operand, read_later: bool) -> str:
    if operand.constraint == "n":
        return f"constexpr int64_t ptx_{number} = {operand.expression};"
    bits = f"ptx::{_CONSTRAINED_TYPES[operand.constraint[-1]]}"
    if read_later or operand.constraint[0] in "=+":
        return f"{bits}& ptx_{number} = ptx::in_place<{bits}>{operand.expression};"
    return f"{bits} ptx_{number} = ptx::bit_cast<{bits}>{operand.expression};"


def _steps(text: str) -> list[str]:
    """The statements, without the braces that give them a scope."""
    return [step for part in text.split(";") if (step := part.lstrip("{} ").strip())]


def _step(text: str, arch: int) -> str:
    if declaration := _DECLARATION.fullmatch(text):
        kind = f"b{declaration[1]}" if declaration[1] else "bool"
        return f"{kind} {_registers(declaration[2])};"
    instruction = _INSTRUCTION.fullmatch(text)
    assert instruction
    guard, opcode, operands = instruction.groups()
    call = model_call(opcode, [_argument(operand) for operand in _split(operands, ",") if operand], arch)
    return f"if ({_registers(guard)}) {call}" if guard else call


def _argument(operand: str) -> str:
    """An address loses its brackets, a vector becomes a list of pointers, and `d|p` becomes two arguments."""
    bare = _registers(re.sub(r"\b0[fF]([0-9a-fA-F]{8})\b", r"0x\1u", operand.strip("[]").replace("|", ", ")))
    return re.sub("{.*}", lambda vector: vector[0].replace("ptx_", "&ptx_"), bare)


def _registers(text: str) -> str:
    return re.sub(
        r"%(\d+)|\b([A-Za-z_]\w*)", lambda name: "ptx_" + ("sink" if name[0] == "_" else name[1] or name[2]), text
    )
