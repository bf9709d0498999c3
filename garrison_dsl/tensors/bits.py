"""Moves codes between stored tensors and flat arrays that hold one code per slot, in row-major order.

Every stored tensor is seen as records of bytes, with codes at fixed bit positions in each record. A struct's slot
is one record. A packed field's bit streams are cut into records of eight codes, which always end on a byte.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from garrison_dsl.ir.expr import constant
from garrison_dsl.ir.formats import Field, Member, Struct
from garrison_dsl.ir.storage import Storage
from garrison_dsl.tensors.chunks import chunk_size
from garrison_dsl.tensors.codes import code_dtype, torch_dtype


def stored_shape(storage: Storage, member: Member) -> tuple[int, ...]:
    return tuple(map(constant, storage.stored(member).shape))


def unpack(storage: Storage, member: Member, stored: Tensor) -> dict[str, Tensor]:
    """The codes of each field in a top-level member."""
    if isinstance(member, Struct):
        records = stored.reshape(math.prod(stored.shape[:-1]), stored.shape[-1])
        return {field.name: _read(records, starts, field.type.bits) for field, starts in positions(storage, member)}
    bits = member.type.bits
    words = stored.view(code_dtype(member.word.bits))
    if bits == member.word.bits or not words.numel():
        return {member.name: words.reshape(-1).to(code_dtype(bits))}
    axis, slots = _packed_axis(storage, member)
    streams = words.movedim(axis, -1)
    stream_bytes = _as_bytes(streams).reshape(-1, streams.shape[-1] * member.word.bits // 8)
    records = _resized(stream_bytes, -(-slots // 8) * bits).reshape(-1, bits)
    codes = _read(records, torch.arange(8) * bits, bits).reshape(*streams.shape[:-1], -1)
    return {member.name: codes[..., :slots].movedim(-1, axis).reshape(-1)}


def pack(storage: Storage, member: Member, codes: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """The stored tensor of a top-level member. Padding is 0."""
    shape, word = stored_shape(storage, member), storage.stored(member).word
    if 0 in shape:
        return torch.zeros(shape, dtype=code_dtype(word.bits), device=device).view(torch_dtype(word))
    if isinstance(member, Struct):
        records = torch.zeros(math.prod(shape[:-1]), shape[-1], dtype=torch.uint8, device=device)
        for field, starts in positions(storage, member):
            _write(records, starts, field.type.bits, codes[field.name])
        return records.reshape(shape)
    bits = member.type.bits
    if bits == word.bits:
        return codes[member.name].reshape(shape).view(torch_dtype(word))
    axis, slots = _packed_axis(storage, member)
    streams = codes[member.name].reshape(*shape[:axis], slots, *shape[axis + 1 :]).movedim(axis, -1)
    # Short streams share no record, so each is padded to whole records.
    padded = _resized(streams.reshape(-1, slots), -(-slots // 8) * 8)
    records = torch.zeros(padded.numel() // 8, bits, dtype=torch.uint8, device=device)
    _write(records, torch.arange(8) * bits, bits, padded)
    stream_bytes = _resized(records.reshape(len(padded), -1), shape[axis] * word.bits // 8)
    words = stream_bytes.reshape(-1).view(code_dtype(word.bits)).reshape(*streams.shape[:-1], -1)
    return words.movedim(-1, axis).contiguous().view(torch_dtype(word))


def _packed_axis(storage: Storage, field: Field) -> tuple[int, int]:
    """The stored axis that the bit streams run along, and how many codes each holds."""
    extents = storage.extents(field)
    return len(storage.leading) + field.along, constant(extents[field.along]) if extents else 1


def positions(storage: Storage, struct: Struct, starts: Tensor | None = None) -> Iterator[tuple[Field, Tensor]]:
    """Each field inside `struct`, with the first bit of each of its slots. `starts` are those of the struct's."""
    starts = torch.zeros(1, dtype=torch.int64) if starts is None else starts
    for member in struct.members:
        slots = math.prod(map(constant, storage.extents(member)))
        inner = (starts[:, None] + torch.arange(slots) * storage.slot_bits(member)).flatten()
        if isinstance(member, Struct):
            yield from positions(storage, member, inner)
        else:
            yield member, inner
        starts = starts + storage.member_bits(member)


def _read(records: Tensor, starts: Tensor, bits: int) -> Tensor:
    first, shift, straddles = _byte_positions(starts, bits, records.device)
    codes = torch.empty(len(records), len(first), dtype=torch.uint8, device=records.device)
    for rows in _row_blocks(codes):
        index = first.expand(len(codes[rows]), -1)
        part = records[rows].gather(1, index) >> shift
        if straddles:
            following = (first + 1).clamp(max=records.shape[1] - 1).expand_as(index)
            part |= records[rows].gather(1, following) << 1 << 7 - shift
        codes[rows] = part & (1 << min(bits, 8)) - 1
    return codes.reshape(-1).view(code_dtype(bits))


def _write(records: Tensor, starts: Tensor, bits: int, codes: Tensor) -> None:
    first, shift, straddles = _byte_positions(starts, bits, records.device)
    codes = _as_bytes(codes).reshape(len(records), len(first))
    for rows in _row_blocks(codes):
        # No two codes share a bit, so adding is the same as or-ing.
        part = codes[rows]
        records[rows].scatter_add_(1, first.expand_as(part), part << shift)
        if straddles:
            following = (first + 1).clamp(max=records.shape[1] - 1)
            records[rows].scatter_add_(1, following.expand_as(part), part >> 1 >> 7 - shift)


def _byte_positions(starts: Tensor, bits: int, device: torch.device) -> tuple[Tensor, Tensor, bool]:
    """Each code's first byte and its shift there, and whether any reaches into the next. Wide codes go byte by byte."""
    starts = (starts[:, None] + torch.arange(0, bits, 8)).flatten()
    straddles = bool((starts % 8 + min(bits, 8) > 8).any())
    return (starts // 8).to(device), (starts % 8).to(device, torch.uint8), straddles


def _row_blocks(matrix: Tensor) -> Iterator[slice]:
    rows = max(8 * chunk_size(matrix.device) // max(matrix.shape[1], 1), 1)
    return (slice(start, start + rows) for start in range(0, len(matrix), rows))


def _as_bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(-1).as_strided([words.numel()], [1]).view(torch.uint8)


def _resized(matrix: Tensor, columns: int) -> Tensor:
    """Cut, or padded with zeros."""
    return functional.pad(matrix, (0, columns - matrix.shape[1])) if columns != matrix.shape[1] else matrix
