"""Element types: how many bits a code has, and which number each code stands for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Special = Literal["finite", "fn", "fnuz", "ieee"]


@dataclass(frozen=True)
class IntType:
    bits: int
    signed: bool

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def largest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    def value(self, code: int) -> int:
        return code - (1 << self.bits) if code > self.largest else code

    def __str__(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"


@dataclass(frozen=True)
class FloatType:
    """Sign, exponent and mantissa, from the top bit down. An unsigned one has neither zero nor subnormals."""

    exp: int
    man: int
    bias: int
    special: Special
    signed: bool = True

    @property
    def bits(self) -> int:
        return self.signed + self.exp + self.man

    @property
    def largest_code(self) -> int:
        reserved = {"finite": 0, "fnuz": 0, "fn": 1, "ieee": 1 << self.man}[self.special]
        return (1 << self.exp + self.man) - 1 - reserved

    @property
    def largest(self) -> float:
        return self.value(self.largest_code)

    @property
    def lowest(self) -> float:
        return -self.largest if self.signed else self.value(0)

    def value(self, code: int) -> float:
        negative, magnitude = divmod(code, 1 << self.exp + self.man)
        exponent, mantissa = divmod(magnitude, 1 << self.man)
        if self.special == "fnuz" and negative and not magnitude:
            return math.nan
        if magnitude > self.largest_code:
            size = math.inf if self.special == "ieee" and not mantissa else math.nan
        elif exponent or not self.signed:
            size = math.ldexp((1 << self.man) + mantissa, exponent - self.bias - self.man)
        else:
            size = math.ldexp(mantissa, 1 - self.bias - self.man)
        return -size if negative else size

    def __str__(self) -> str:
        spelled = f"float(exp = {self.exp}, man = {self.man}, special = {self.special}, bias = {self.bias})"
        return next((name for name, known in FLOAT_TYPES.items() if known == self), spelled)


@dataclass(frozen=True)
class TableType:
    """Code `i` means `entries[i]`, a finite float32."""

    entries: tuple[float, ...]
    signs: tuple[float, ...] = field(init=False, repr=False)  # compared too, because 0.0 == -0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "signs", tuple(math.copysign(1, entry) for entry in self.entries))

    @property
    def bits(self) -> int:
        return len(self.entries).bit_length() - 1

    @cached_property
    def largest(self) -> float:
        return max(self.entries)

    @cached_property
    def lowest(self) -> float:
        return min(self.entries)

    def value(self, code: int) -> float:
        return self.entries[code]

    def __str__(self) -> str:
        return f"table({', '.join(f'{entry:.9g}' for entry in self.entries)})"


ElementType = IntType | FloatType | TableType

FLOAT16 = FloatType(5, 10, 15, "ieee")
BFLOAT16 = FloatType(8, 7, 127, "ieee")
FLOAT32 = FloatType(8, 23, 127, "ieee")
E4M3 = FloatType(4, 3, 7, "fn")
E5M2 = FloatType(5, 2, 15, "ieee")
E2M1 = FloatType(2, 1, 1, "finite")
E2M3 = FloatType(2, 3, 1, "finite")
E3M2 = FloatType(3, 2, 3, "finite")
E8M0 = FloatType(8, 0, 127, "fn", signed=False)
INT8, INT32, INT64 = IntType(8, True), IntType(32, True), IntType(64, True)
UINT8 = IntType(8, False)

FLOAT_TYPES: dict[str, FloatType] = {
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "float32": FLOAT32,
    "float4_e2m1fn": E2M1,
    "float6_e2m3fn": E2M3,
    "float6_e3m2fn": E3M2,
    "float8_e4m3fn": E4M3,
    "float8_e4m3fnuz": FloatType(4, 3, 8, "fnuz"),
    "float8_e5m2": E5M2,
    "float8_e5m2fnuz": FloatType(5, 2, 16, "fnuz"),
    "float8_e8m0fnu": E8M0,
}
_INT_TYPES = [IntType(bits, signed) for bits in (*range(1, 9), 16, 32) for signed in (True, False)] + [INT64]
BUILTIN_TYPES: dict[str, ElementType] = {**{str(each): each for each in _INT_TYPES}, **FLOAT_TYPES}


def default_word(element: ElementType) -> ElementType:
    """The type of the tensor that holds `element` when a field names none. Its `str` is a torch dtype's name."""
    return element if element.bits >= 8 and str(element) in BUILTIN_TYPES else UINT8


def all_values(element: ElementType) -> tuple[float, ...]:
    """The value of every code, in code order. Meant for types of at most 8 bits."""
    return tuple(element.value(code) for code in range(1 << element.bits))
