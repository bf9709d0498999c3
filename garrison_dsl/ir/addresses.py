"""Where the bits of a slot lie in its tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from garrison_dsl.ir.expr import Expr, Int, Op, product
from garrison_dsl.ir.formats import Struct
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Slot, field_key
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import Linear, simplify
from garrison_dsl.ir.storage import Storage


@dataclass(frozen=True)
class Location:
    """`bits` bits, from `bit` on, of a stream whose words lie `stride` words apart, starting at word `first`."""

    key: str
    bits: int
    bit: Expr
    first: Expr
    stride: Expr
    word_bytes: int

    def byte(self, offset: int = 0) -> Expr:
        """The byte of the tensor that holds the slot's bit number `offset`."""
        in_stream = simplify((self.bit + offset) // 8)
        word = self.first + in_stream // self.word_bytes * self.stride
        return simplify(word * self.word_bytes + in_stream % self.word_bytes)

    @property
    def shift(self) -> Expr:
        return simplify(self.bit % 8)

    @property
    def straddles(self) -> bool:
        """Whether a slot of at most 8 bits can cross from one byte into the next."""
        step = Linear.of(self.shift).divisor
        aligned = 8 % self.bits == 0 and Linear.of(self.bit).divisor % self.bits == 0
        return step != 0 and not aligned and interval(self.shift)[1] + self.bits > 8

    def aligned_index(self, bits: int) -> Expr | None:
        """The index of the `bits` bits from here on, if one aligned access reaches them."""
        within_word = self.stride == Int(1) or bits <= self.word_bytes * 8
        if self.shift != Int(0) or not within_word or Linear.of(self.byte()).divisor % (bits // 8):
            return None
        return simplify(self.byte() // (bits // 8))

    @property
    def element_index(self) -> Expr | None:
        return self.aligned_index(self.bits) if self.bits >= 8 else None


def locate(tensor: Tensor, slot: Slot) -> Location:
    storage, path = Storage(tensor.format, tensor.shape), tensor.format.paths[slot.field]
    top = path.members[0]
    shape = [simplify(size) for size in storage.stored(top).shape]
    key, bits = field_key(tensor.name, top.name), slot.type.bits
    outer_count = tensor.leading + len(top.subscripts)
    outer, rest = list(slot.subscripts[:outer_count]), slot.subscripts[outer_count:]
    if isinstance(top, Struct):
        bit: Expr = Int(0)
        for struct, member in zip(path.structs, path.members[1:]):
            before = sum(map(storage.member_bits, struct.members[: struct.members.index(member)]))
            own, rest = rest[: len(member.subscripts)], rest[len(member.subscripts) :]
            bit = bit + before + flat_index(own, storage.extents(member)) * storage.slot_bits(member)
        return Location(key, bits, simplify(bit), flat_index([*outer, Int(0)], shape), Int(1), 1)
    word_bytes = top.word.bits // 8
    if bits == top.word.bits or not top.subscripts:
        return Location(
            key, bits, Int(0), flat_index(outer + [Int(0)] * (len(shape) - len(outer)), shape), Int(1), word_bytes
        )
    along = tensor.leading + top.along
    first = flat_index([*outer[:along], Int(0), *outer[along + 1 :]], shape)
    return Location(key, bits, simplify(outer[along] * bits), first, simplify(product(*shape[along + 1 :])), word_bytes)


def flat_index(subscripts: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major index."""
    index: Expr = Int(0)
    for subscript, extent in zip(subscripts, shape, strict=True):
        match subscript:
            # Undo a split of rows by a dynamic size, which the simplifier cannot see through.
            case Op("%", (whole, divisor)) if divisor == extent and index == Op("//", (whole, divisor)):
                index = whole
            case _:
                index = index * extent + subscript
    return index


def split_index(index: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The subscripts of a row-major index."""
    subscripts: list[Expr] = []
    for extent in reversed(shape[1:]):
        subscripts.append(index % extent)
        index = index // extent
    return [index, *reversed(subscripts)] if shape else []
