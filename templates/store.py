"""Writing codes into their slots."""

from __future__ import annotations

from collections.abc import Sequence

from garrison_dsl.ir.addresses import Location, locate
from garrison_dsl.ir.expr import Expr, Int
from garrison_dsl.ir.lowered import Call, Code, Slot, word
from garrison_dsl.ir.simplify import Linear, simplify
from garrison_dsl.plan.results import Elementwise
from garrison_dsl.templates.body import Body


def store_elements(body: Body, step: Elementwise, elements: Sequence[tuple[Sequence[Expr], Expr]]) -> None:
    """Round values to a plain tensor's type and store them at their subscripts."""
    element = step.tensor.format.paths[""].field.type
    slots = [Slot(step.tensor.name, "", element, tuple(subscripts)) for subscripts, _ in elements]
    store_values(body, list(zip(slots, (value for _, value in elements))), step.overflows)


def store_values(body: Body, values: Sequence[tuple[Slot, Expr]], overflows: bool = False) -> None:
    """Slots that fill whole bytes together are stored together. Any others are OR-ed into zeroed memory."""
    places, codes = [], []
    for slot, value in dict(values).items():
        places.append(locate(body.tensors[slot.tensor], slot))
        is_copy = isinstance(value, Slot) and value.type == slot.type
        keeps_infinity = overflows and not is_copy
        codes.append(body.conversions.code_of(slot.type, value, True) if keeps_infinity else Code(value, slot.type))
    codes = list(map(simplify, codes))
    body.share(*codes)
    if not _store_together(body, places, codes):
        for place, code in zip(places, codes):
            _store_one(body, place, code)


def _store_together(body: Body, places: list[Location], codes: list[Expr]) -> bool:
    bits, total = places[0].bits, places[0].bits * len(places)
    origin = places[0].byte() * 8
    firsts = [Linear.of(place.byte() * 8 + place.shift - origin) for place in places]
    lasts = [Linear.of(place.byte(bits - 1) * 8 - origin) for place in places]
    if len(places) == 1 or bits > 16 or total % 8 or any(form.terms for form in (*firsts, *lasts)):
        return False
    offsets = [form.constant for form in firsts]
    dense = all(last.constant == (offset + bits - 1) // 8 * 8 for offset, last in zip(offsets, lasts))
    if not dense or sorted(offsets) != list(range(0, total, bits)):
        return False
    alignment = Linear.of(places[0].byte()).divisor
    width = next(width for width in (32, 16, 8) if total % width == 0 and alignment % (width // 8) == 0)
    for start in range(0, total, width):
        parts = sorted(
            (each for each in zip(offsets, codes) if start - bits < each[0] < start + width), key=lambda each: each[0]
        )
        value: Expr = Int(0)
        for offset, code in parts:
            value = word("deposit", value, code // (1 << max(start - offset, 0)), max(offset - start, 0))
        match [code for _, code in parts]:
            case [Call("to_float16" | "to_bfloat16" as name, (low,)), Call(_, (high,))] if (
                body.target.backend == "cuda"
            ):
                value = word(name.replace("to_", "pair_"), low, high)
        index = (places[0].byte() + start // 8) // (width // 8)
        body.do(f"store{width}", body.pointer(places[0].key, written=True), index, value)
    return True


def _store_one(body: Body, place: Location, code: Expr) -> None:
    tensor = body.pointer(place.key, written=True)
    if place.element_index is not None:
        body.do(f"store{place.bits}", tensor, place.element_index, code)
    elif place.bits > 8:
        for first in range(0, place.bits, 8):
            body.do("store8", tensor, place.byte(first), code // (1 << first) % 256)
    else:
        shifted = word("deposit", 0, code, place.shift)
        body.do("or8", tensor, place.byte(), shifted)
        if place.straddles:
            body.do("or8", tensor, place.byte(place.bits - 1), shifted // 256)
