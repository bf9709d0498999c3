"""From slots, codes and roundings to calls of the device headers. Each is derived from a type's bits."""

from __future__ import annotations

import math
import struct
from fractions import Fraction

from garrison_dsl.hardware.instructions import PTX_NAMES
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.addresses import Location
from garrison_dsl.ir.expr import Expr, Int, Listing, op
from garrison_dsl.ir.lowered import INT32_MAX, Call, bit_field, load, real, word
from garrison_dsl.ir.numbers import float_bits
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.ir.types import E4M3, E5M2, ElementType, FloatType, IntType, TableType, all_values


def stored_code(place: Location) -> Expr:
    if place.element_index is not None:
        return load(place.key, place.bits, place.element_index)
    if place.bits > 8:
        parts = (load(place.key, 8, place.byte(first)) * (1 << first) for first in range(0, min(place.bits, 56), 8))
        top = Call("sign_extend", (load(place.key, 8, place.byte(56)), Int(8)), "int32", 127, -128)
        return sum(parts, top * (1 << 56) if place.bits == 64 else Int(0))
    source = load(place.key, 8, place.byte())
    if place.straddles:
        source = word("deposit", source, load(place.key, 8, place.byte(place.bits - 1)), 8)
    return bit_field(source, place.shift, place.bits)


class Conversions:
    """Holds the constant tables that one program needs."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[tuple[str, tuple[float, ...]], tuple[str, str]] = {}

    @property
    def source(self) -> list[str]:
        return [text for _, text in self.functions.values()]

    def value_of(self, element: ElementType, code: Expr) -> Expr:
        low, high = interval(code)
        if element.bits < 32 and (low < 0 or high >> element.bits):
            code = bit_field(code, 0, element.bits)
        if isinstance(element, IntType):
            if element.bits == 64 or not element.signed:
                return code % (1 << 32) if element.bits == 32 and (low < 0 or high >> 32) else code
            return Call("sign_extend", (code, Int(element.bits)), "int32", element.largest, element.lowest)
        if element.bits > 8:
            return real("as_float" if element.bits == 32 else f"from_{element}", code)
        if isinstance(element, TableType) or not _is_ordinary(element):
            if isinstance(element, FloatType) and not element.signed:
                return real("from_exponent", code)
            return real(self._function("entry", all_values(element)), code)
        infinity = element.largest_code + 1 if element.special == "ieee" else -1
        return real("from_small_float", code, *_fields(element), infinity, _lone_nan(element))

    def code_of(self, element: ElementType, value: Expr, overflows: bool = False) -> Expr:
        if isinstance(element, IntType):
            limits = Int(element.lowest), Int(element.largest)
            if value.integer:
                whole = simplify(op("clamp", value, *limits))
            elif element.bits <= 16:
                whole = Call("to_small_integer", (value, *limits), "int32", element.largest, element.lowest)
            else:
                whole = Call("to_integer", (value, *limits), "int64")
            return whole if element.bits == 64 else simplify(whole % (1 << element.bits))
        value = op("*", value, 1.0) if value.integer else value
        if element.bits > 8 and not overflows:
            value = op("clamp", value, element.lowest, element.largest)
        if element.bits == 32:
            return word("as_bits", value)
        args: tuple[int, ...] = ()
        if element.bits == 16:
            name = f"to_{element}"
        elif isinstance(element, FloatType) and element in (E4M3, E5M2) and self.target.converts_fp8:
            name = f"to_{PTX_NAMES[element]}"
        elif isinstance(element, FloatType) and not element.signed:
            name = "to_exponent"
        elif isinstance(element, TableType) or not _is_ordinary(element):
            name = self._function("nearest" if isinstance(element, TableType) else "nearest_even", all_values(element))
        else:
            name, args = "to_small_float", (*_fields(element), _nan_code(element), _lone_nan(element))
        return Call(name, (value, *map(Int, args)), "int32", (1 << element.bits) - 1, 0)

    def look_up(self, listing: Listing, position: Expr) -> Expr:
        element, values = listing.type, listing.values
        if not isinstance(element, IntType):
            return real(self._function("entry", values), position)
        low, high, key = int(min(values)), int(max(values)), (str(element), values)
        if key not in self.functions:
            name = f"listed{len(self.functions)}"
            self.functions[key] = name, _look_up_integer(name, element, values)
        is_wide = max(-low, high) > INT32_MAX
        return Call(self.functions[key][0], (position,), "int64" if is_wide else "int32", high, low)

    def _function(self, kind: str, entries: tuple[float, ...]) -> str:
        key = kind, tuple(math.inf if math.isnan(entry) else entry for entry in entries)
        if key not in self.functions:
            name = f"{kind}{len(self.functions)}"
            self.functions[key] = name, _look_up(name, entries) if kind == "entry" else _search(name, entries, kind)
        return self.functions[key][0]


def _is_ordinary(element: FloatType) -> bool:
    """Whether every value is a normal float32, as the bit-twiddling conversions need."""
    return element.signed and element.value(1) >= 2.0**-126 and element.largest < 2.0**127 and element.bias > -100


def _fields(element: FloatType) -> tuple[int, ...]:
    return element.exp, element.man, element.bias, element.largest_code


def _lone_nan(element: FloatType) -> int:
    return 1 << element.bits - 1 if element.special == "fnuz" else -1


def _nan_code(element: FloatType) -> int:
    top = (1 << element.bits - 1) - 1
    return _lone_nan(element) if element.special == "fnuz" else top if math.isnan(element.value(top)) else 0


def _look_up(name: str, entries: tuple[float, ...]) -> str:
    words = ", ".join(f"{float_bits(entry):#x}" for entry in entries)
    return (
        f"GQ_TABLE uint gq_{name}_bits[] = {{{words}}};\n"
        f"GQ_FN float gq_{name}(int code) {{ return gq_as_float(gq_{name}_bits[code]); }}"
    )


def _look_up_integer(name: str, element: IntType, values: tuple[float, ...]) -> str:
    stored = f"{'int' if element.signed else 'uint'}{max(element.bits, 8)}_t"
    result = "int64_t" if max(map(abs, values)) > INT32_MAX else "int"
    numbers = ", ".join(f"{value + 1} - 1" if value == -(2**63) else str(value) for value in values)
    return (
        f"GQ_TABLE {stored} gq_{name}_values[] = {{{numbers}}};\n"
        f"GQ_FN {result} gq_{name}(int position) {{ return gq_{name}_values[position]; }}"
    )


def _search(name: str, entries: tuple[float, ...], kind: str) -> str:
    """Bisect over the lowest float32 that goes to each value. A tie goes to the lowest code, or to the even one."""
    first_codes = {entry: code for code, entry in reversed(list(enumerate(entries))) if math.isfinite(entry)}
    values = sorted(first_codes)
    starts = [-math.inf]
    for below, above in zip(values, values[1:]):
        upward = first_codes[above] < first_codes[below] if kind == "nearest" else first_codes[above] % 2 == 0
        starts.append(_first_float32((Fraction(below) + Fraction(above)) / 2, inclusive=upward))
    nan = next((code for code, entry in enumerate(entries) if math.isnan(entry)), -1)
    return (
        f"GQ_TABLE uint gq_{name}_starts[] = {{{', '.join(f'{float_bits(start):#x}' for start in starts)}}};\n"
        f"GQ_TABLE uint8_t gq_{name}_codes[] = {{{', '.join(str(first_codes[value]) for value in values)}}};\n"
        f"GQ_FN int gq_{name}(float x) {{\n"
        f"  if (x != x) {'x = 0.f' if nan < 0 else f'return {nan}'};\n"
        f"  int at = 0;\n"
        f"  for (int step = {len(entries) // 2}; step; step /= 2)\n"
        f"    if (at + step < {len(values)} && x >= gq_as_float(gq_{name}_starts[at + step])) at += step;\n"
        f"  return gq_{name}_codes[at];\n}}"
    )


def _first_float32(bound: Fraction, inclusive: bool) -> float:
    bits = float_bits(float(bound) + 0.0)
    (value,) = struct.unpack("<f", struct.pack("<I", bits))
    if math.isinf(value) or value > bound or (inclusive and value == bound):
        return value
    return struct.unpack("<f", struct.pack("<I", 1 if value == 0 else bits + (1 if value > 0 else -1)))[0]
