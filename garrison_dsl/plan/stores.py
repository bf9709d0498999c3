"""The fewest stores that put some codes into their slots."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from garrison_dsl.ir.addresses import Location, locate
from garrison_dsl.ir.expr import Expr, Int
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Code, Slot, word
from garrison_dsl.ir.simplify import Linear, simplify


@dataclass(frozen=True)
class Store:
    key: str
    bits: int
    index: Expr  # in units of `bits`
    word: Expr
    shares_byte: bool = False  # other threads own the byte's other bits, so the word is OR-ed into zeroed memory
    more_words: tuple[Expr, ...] = ()  # a vector of 32-bit words goes on with these


def stores_of(tensor: Tensor, values: Sequence[tuple[Slot, Expr]], overflows: bool) -> list[Store]:
    """Slots of one field that fill whole bytes together are stored together."""
    by_slot = dict(values)
    places = [locate(tensor, slot) for slot in by_slot]
    codes = [simplify(Code(value, slot.type, overflows)) for slot, value in by_slot.items()]
    return list(_together(places, codes)) or [store for each in zip(places, codes) for store in _alone(*each)]


def as_vectors(stores: Sequence[Store]) -> list[Store]:
    """The stores of one field, with aligned neighbouring words joined into vectors of 16 or 8 bytes."""
    if not stores or any(store.bits != 32 for store in stores):
        return list(stores)
    first = stores[0].index
    if any(simplify(store.index - first) != Int(number) for number, store in enumerate(stores)):
        return list(stores)
    count = math.gcd(4, len(stores), Linear.of(simplify(first)).divisor)
    words = [store.word for store in stores]
    return [
        Store(store.key, 32 * count, store.index // count, store.word, more_words=tuple(words[at + 1 : at + count]))
        for at, store in list(enumerate(stores))[::count]
    ]


def _together(places: list[Location], codes: list[Expr]) -> Iterator[Store]:
    bits, total = places[0].bits, places[0].bits * len(places)
    origin = places[0].byte() * 8
    firsts = [Linear.of(place.byte() * 8 + place.shift - origin) for place in places]
    lasts = [Linear.of(place.byte(bits - 1) * 8 - origin) for place in places]
    if len(places) == 1 or bits > 16 or total % 8 or any(form.terms for form in (*firsts, *lasts)):
        return
    offsets = [form.constant for form in firsts]
    dense = all(last.constant == (offset + bits - 1) // 8 * 8 for offset, last in zip(offsets, lasts))
    if not dense or sorted(offsets) != list(range(0, total, bits)):
        return
    alignment = Linear.of(places[0].byte()).divisor
    width = next(width for width in (32, 16, 8) if total % width == 0 and alignment % (width // 8) == 0)
    ordered = sorted(zip(offsets, codes), key=lambda each: each[0])
    for start in range(0, total, width):
        parts = [(offset - start, code) for offset, code in ordered if start - bits < offset < start + width]
        value: Expr = Int(0)
        for offset, code in parts:
            value = word("deposit", value, code // (1 << max(-offset, 0)), max(offset, 0))
        if (bits, width) == (16, 32):
            value = word("join_halves", *(code for _, code in parts))
        yield Store(places[0].key, width, (places[0].byte() + start // 8) // (width // 8), value)


def _alone(place: Location, code: Expr) -> Iterator[Store]:
    if place.element_index is not None:
        yield Store(place.key, place.bits, place.element_index, code)
    elif place.bits > 8:
        for first in range(0, place.bits, 8):
            yield Store(place.key, 8, place.byte(first), code // (1 << first) % 256)
    else:
        shifted = word("deposit", 0, code, place.shift)
        yield Store(place.key, 8, place.byte(), shifted, shares_byte=True)
        if place.straddles:
            yield Store(place.key, 8, place.byte(place.bits - 1), shifted // 256, shares_byte=True)
