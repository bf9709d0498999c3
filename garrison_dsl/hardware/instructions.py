"""Tensor-core instructions. Weights are the register operand, so the product is computed transposed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from garrison_dsl.ir.types import BFLOAT16, E4M3, E5M2, FLOAT16, INT8, FloatType, IntType
from garrison_dsl.layout import Layout

Carrier = FloatType | IntType
Family = Literal["wgmma", "mma"]

PTX_NAMES: dict[Carrier, str] = {FLOAT16: "f16", BFLOAT16: "bf16", E4M3: "e4m3", E5M2: "e5m2", INT8: "s8"}


@dataclass(frozen=True)
class Instruction:
    family: Family
    column_carrier: Carrier  # the operand in registers: 16 rows a warp
    row_carrier: Carrier  # the operand in shared memory
    macs_per_clock: int  # of one multiprocessor
    accumulator_bits: int = 24  # of precision, while products are added inside the tensor core

    def __post_init__(self) -> None:
        assert self.column_carrier.bits == self.row_carrier.bits

    @property
    def bits(self) -> int:
        return self.column_carrier.bits

    @property
    def k(self) -> int:
        return 256 // self.bits

    @property
    def sums_integers(self) -> bool:
        return isinstance(self.column_carrier, IntType)

    @property
    def fragment(self) -> Layout:
        """(lane, value) to row + 16 * k, for the register operand. Values fill four registers in order."""
        packed = 32 // self.bits
        return Layout(((4, 8), (packed, 2, 2)), ((16 * packed, 1), (16, 8, 64 * packed)))

    def shape(self, block_m: int | str = "N") -> str:
        return f"m64n{block_m}k{self.k}" if self.family == "wgmma" else f"m16n8k{self.k}"

    def opcode(self, block_m: int | str = "N") -> str:
        total = "s32" if self.sums_integers else "f32"
        types = f"{total}.{PTX_NAMES[self.column_carrier]}.{PTX_NAMES[self.row_carrier]}"
        if self.family == "wgmma":
            return f"wgmma.mma_async.sync.aligned.{self.shape(block_m)}.{types}"
        return f"mma.sync.aligned.{self.shape()}.row.col.{types}.{total}"


def wide(family: Family, rate: int) -> tuple[Instruction, ...]:
    return tuple(Instruction(family, carrier, carrier, rate) for carrier in (BFLOAT16, FLOAT16))


def integer(family: Family, rate: int) -> tuple[Instruction, ...]:
    return (Instruction(family, INT8, INT8, rate),)


def fp8(family: Family, rate: int, accumulator_bits: int) -> tuple[Instruction, ...]:
    return tuple(Instruction(family, a, b, rate, accumulator_bits) for a in (E4M3, E5M2) for b in (E4M3, E5M2))
