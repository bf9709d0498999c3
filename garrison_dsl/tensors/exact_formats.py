"""Random quantized tensors whose values are small whole numbers, so that a GEMM on them does not round."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from garrison_dsl.ir import formats
from garrison_dsl.ir.expr import Op, walk
from garrison_dsl.ir.types import FloatType, IntType
from garrison_dsl.tensors.binding import checked_shape
from garrison_dsl.tensors.chunks import Chunk, chunk_shape, chunks, coordinates, working_device
from garrison_dsl.tensors.codes import round_to_codes, values_of
from garrison_dsl.tensors.evaluation import PlainArithmetic
from garrison_dsl.tensors.quantized import Format, QuantizedTensor
from garrison_dsl.tensors.random_formats import CodeDrawer
from garrison_dsl.tensors.slots import Elements, Slots

_LARGEST_WHOLE = 8  # 128 products of two such numbers fit the 14 bits of an FP8 accumulator
_CORE_REDRAWS = 12
# What becomes of a group's integer scales and zero points when no core suits them, round by round.
_REPAIRS = ("keep", "copy", "copy", "clear", "clear", "clear")


def exact_quantized(
    format: formats.Format, shape: Sequence[int], seed: int = 0, device: torch.device | str = "cpu"
) -> QuantizedTensor:
    """A format may have no such values. Its tensor is then only finite, and the comparison sees that sums round."""
    shape = checked_shape(format, shape)
    generator = torch.Generator(working_device(torch.device(device))).manual_seed(seed)
    drawer = _WholeDrawer(Slots(format, shape, generator.device), 0, generator)
    drawer.fill()
    drawer.redraw_outliers()
    for repair in _REPAIRS:
        # A new scale may spoil elements that were done, even in another chunk.
        were_whole = [drawer.mend(chunk, repair) for chunk in chunks(shape, generator.device)]
        if all(were_whole):
            break
    return QuantizedTensor(Format(format), drawer.slots.packed(), shape).to(device)


class _WholeDrawer(CodeDrawer):
    """Scales are 1 or 2, and other shared integers are small. The cores are then drawn to suit them."""

    def draw(self, name: str, count: int) -> Tensor:
        element, device = self.slots.format.paths[name].field.type, self.slots.device
        is_core = name in self.cores
        if element.bits > 8:
            real = isinstance(element, FloatType)
            numbers = range(-2, 3) if is_core else (1, 2) if real else range(4)
            codes = round_to_codes(torch.tensor(numbers, device=device), element)
        else:
            codes = self.allowed_codes(name)
            values = values_of(codes, element, torch.float64)
            if isinstance(element, IntType):
                suits = (values.abs() <= 3) | is_core
            else:
                suits = _is_whole(2 * values) if is_core else (values == 1) | (values == 2)
            codes = codes[suits] if suits.any() else codes
        return codes[self._choose(len(codes), count)]

    def mend(self, chunk: Chunk, repair: str) -> bool:
        """Gives each element that is not whole the codes of one that is. Returns whether all were whole already."""
        grid, shape = coordinates(chunk, self.slots.device), chunk_shape(chunk)
        is_whole = self._are_whole(grid).expand(shape)
        if is_whole.all():
            return True
        donors, pending = ([each.expand(shape)[mask] for each in grid] for mask in (is_whole, ~is_whole))
        fields = [path.field for path in self.slots.format.paths.values() if path.field.bound is None]
        cores = [field.name for field in fields if field.name in self.cores]
        integers = [field.name for field in fields if isinstance(field.type, IntType) and field.name not in cores]
        codes = self.slots.codes
        for attempt in range(_CORE_REDRAWS if len(donors[0]) else 0):
            chosen = self._choose(len(donors[0]), len(pending[0]))
            source, target = self._elements([each[chosen] for each in donors]), self._elements(pending)
            shared = integers if attempt == _CORE_REDRAWS // 2 and repair != "keep" else []
            for name in (*cores, *shared):
                slots, others = torch.broadcast_tensors(target.slot(name), source.slot(name))
                codes[name][slots] = 0 if name in shared and repair == "clear" else codes[name][others]
            unfit = ~self._are_whole(pending).expand_as(pending[0])
            pending = [each[unfit] for each in pending]
            if not len(pending[0]):
                break
        return False

    def _are_whole(self, positions: Sequence[Tensor]) -> Tensor:
        elements, decode = self._elements(positions), self.slots.format.decode
        are_whole = _is_whole(elements(decode).double())
        # Large terms that cancel would round.
        for node in walk(decode):
            if isinstance(node, Op) and node.name in ("+", "-") and not node.integer:
                are_whole = are_whole & (elements(node.args[0]).abs() <= 4 * _LARGEST_WHOLE)
        return are_whole

    def _elements(self, positions: Sequence[Tensor]) -> Elements[Tensor]:
        return Elements(self.slots, positions, PlainArithmetic(torch.float64, self.slots.device))

    def _choose(self, options: int, count: int) -> Tensor:
        return torch.randint(options, [count], generator=self.generator, device=self.slots.device)


def _is_whole(values: Tensor) -> Tensor:
    return (values == values.round()) & (values.abs() <= _LARGEST_WHOLE)
