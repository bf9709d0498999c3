"""How the packer, and the loaders that stand in for it, read B."""

from __future__ import annotations

from garrison_dsl.ir.addresses import locate
from garrison_dsl.ir.expr import Bitcast, Expr, Int, op, product, substitute, walk
from garrison_dsl.ir.lowered import Axis, Code, Pointer, Slot, bit_field, load, word
from garrison_dsl.ir.simplify import is_multiple, simplify
from garrison_dsl.ir.storage import Storage
from garrison_dsl.templates.scope import Scope


def held_inside(place: Expr, axis: Axis, tile: int) -> Expr:
    """Padding repeats the last row or position. It meets zeros or is dropped, so it need only be finite."""
    return simplify(place if is_multiple(axis.extent, tile) else op("min", place, axis.extent - 1))


def read_in_words(scope: Scope, expr: Expr, in_vectors: bool = False) -> Expr:
    """Narrow slots are read as parts of 32-bit words, or of aligned vectors, so that neighbours share a load."""
    slots = (each for each in walk(expr) if isinstance(each, Slot))
    codes = {each: code for each in slots if (code := _in_its_word(scope, each, in_vectors))}
    values: dict[Expr, Expr] = {slot: Bitcast(slot.type, code) for slot, code in codes.items()}
    return substitute(expr, values | {Code(slot, slot.type): code for slot, code in codes.items()})


def _in_its_word(scope: Scope, slot: Slot, in_vectors: bool) -> Expr | None:
    tensor = scope.tensors[slot.tensor]
    place = locate(tensor, slot)
    stored = Storage(tensor.format, tensor.shape).tensors[place.key.partition(".")[2]]
    bits, byte = product(*stored.shape) * stored.word.bits, place.byte()
    is_in_one = not place.straddles if place.bits <= 8 else place.bits == 16 and place.element_index is not None
    if simplify(bits % 32) != Int(0) or not is_in_one:
        return None
    whole = load(place.key, 32, byte // 4)
    if in_vectors and simplify(bits % 128) == Int(0) and isinstance(in_vector := simplify(byte // 4 % 4), Int):
        whole = word("ld_global_word", Pointer(place.key), byte // 16, in_vector)
    return bit_field(whole, byte % 4 * 8 + place.shift, place.bits)
