"""Cutting a quantized tensor into equal pieces of the same format, with every code kept.

The format's subscripts say which slot an element reads in the whole and which in its piece, and codes are copied
from the one to the other. The pieces are then decoded, and must give the whole's values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from garrison_dsl.errors import Error, error
from garrison_dsl.tensors import QuantizedTensor
from garrison_dsl.tensors.binding import checked_shape, describe
from garrison_dsl.tensors.chunks import chunks, coordinates, working_device
from garrison_dsl.tensors.evaluation import PlainArithmetic
from garrison_dsl.tensors.slots import Elements, Slots

# A size is tried on a corner of the tensor before it is suggested.
_TRIED_LENGTH, _TRIED_PIECES = 256, 16


def split(w: QuantizedTensor, parts: int, dim: int) -> tuple[QuantizedTensor, ...]:
    """`parts` equal pieces along `dim`. A field that does not vary along it, such as a global scale, is repeated."""
    if not isinstance(w, QuantizedTensor):
        raise error(f"cannot split {describe(w)}", "give a QuantizedTensor; for a plain one, use torch.chunk")
    if not isinstance(dim, int) or not -len(w.shape) <= dim < len(w.shape):
        raise error(f"a tensor of shape {list(w.shape)} has no dim {dim!r}", "use -2 for N or -1 for K")
    if not isinstance(parts, int) or parts < 1:
        raise error(f"cannot split a tensor into {parts!r} parts", "give a whole number of 1 or more")
    w = QuantizedTensor(w.format, w.fields, tuple(w.shape))
    whole = Slots.unpacked(w.format._ir, w.shape, w.fields, working_device(w.device))
    axis, length = dim % len(w.shape), w.shape[dim]
    try:
        if length % parts:
            raise _BadCut(f"{parts} does not divide {length}")
        pieces = _Cut(whole, axis, length // parts, w.shape).pieces(parts)
    except _BadCut as why:
        message = f"cannot split {w.format.name}{list(w.shape)} into {parts} parts along dim {dim}: {why}"
        sizes = [size for size in range(1, length) if length % size == 0 and _would_work(whole, axis, size)]
        fix = f"use parts of size {', '.join(map(str, sizes))}" if sizes else "no size works along this dim"
        raise error(message, f"{fix}; or split the float tensor, and quantize each part") from None
    return tuple(QuantizedTensor(w.format, piece.packed(), piece.shape).to(w.device) for piece in pieces)


class _BadCut(Exception):
    pass


def _would_work(whole: Slots, axis: int, size: int) -> bool:
    try:
        corner = [min(each, _TRIED_LENGTH) for each in whole.shape]
        _Cut(whole, axis, size, corner).pieces(min(whole.shape[axis] // size, _TRIED_PIECES))
    except _BadCut:
        return False
    return True


class _Cut:
    """Pieces of `size` along `axis`, filled as far along the other axes as `region` reaches."""

    def __init__(self, whole: Slots, axis: int, size: int, region: Sequence[int]) -> None:
        self.whole, self.axis, self.size = whole, axis, size
        self.shape = (*whole.shape[:axis], size, *whole.shape[axis + 1 :])
        self.region = (*region[:axis], size, *region[axis + 1 :])
        index = whole.format.indices[axis - whole.leading] if axis >= whole.leading else None
        self.taken = {
            name: torch.zeros(whole.count(name), dtype=torch.bool, device=whole.device)
            for name, path in whole.format.paths.items()
            if any(index in subscript.indices for subscript in path.subscripts)
        }

    def pieces(self, count: int) -> list[Slots]:
        try:
            checked_shape(self.whole.format, self.shape)
        except Error as problem:
            raise _BadCut(problem.diagnostics[0].message) from None
        return [self._piece(number * self.size) for number in range(count)]

    def _piece(self, start: int) -> Slots:
        piece = Slots(self.whole.format, self.shape, self.whole.device)
        for name in piece.format.paths:
            self._copy(name, piece, start)
        for old, new in self._elements(piece, start):
            wanted, found = old(piece.format.decode), new(piece.format.decode)
            if not ((wanted == found) | (wanted.isnan() & found.isnan())).all():
                raise _BadCut("the groups of a part would not be those of the whole")
        return piece

    def _copy(self, name: str, piece: Slots, start: int) -> None:
        codes, taken = piece.zero_codes(name), self.taken.get(name)
        earlier = None if taken is None else taken.clone()
        for old, new in self._elements(piece, start):
            source, target = torch.broadcast_tensors(old.slot(name), new.slot(name))
            codes[target] = self.whole.codes[name][source]
            if taken is not None and earlier is not None:
                if earlier[source].any():
                    raise _BadCut(f"the cut at {start} goes through a group that shares one '{name}'")
                taken[source] = True
        if name in piece.bounds and piece.bounds[name] < self.whole.bounds[name]:
            codes = codes.unique(return_inverse=True)[1].to(codes.dtype)  # a piece numbers its own groups from 0
        piece.codes[name] = codes

    def _elements(self, piece: Slots, start: int) -> Iterator[tuple[Elements[Tensor], Elements[Tensor]]]:
        """The same elements in the whole and in the piece, a chunk at a time."""
        arithmetic = PlainArithmetic(torch.float32, piece.device)
        for chunk in chunks(self.region, piece.device):
            within = coordinates(chunk, piece.device)
            shifted = [each + start if axis == self.axis else each for axis, each in enumerate(within)]
            yield Elements(self.whole, shifted, arithmetic), Elements(piece, within, arithmetic)
