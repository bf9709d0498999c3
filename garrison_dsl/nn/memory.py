"""The memory of a weight that may be packed: what its kernels read, and the little else that its stored layout needs.

It is the weight's own, so that new values can be written into it without changing any tensor of the user's.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from garrison_dsl.ir.lowered import field_key
from garrison_dsl.nn.prepared import LayerKernel
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.launch import Values, add_value
from garrison_dsl.runtime.machine import Machine
from garrison_dsl.runtime.preparation import Packs, distinct_bytes, fields_of, pack
from garrison_dsl.runtime.reversal import reversal_of
from garrison_dsl.tensors import QuantizedTensor


class Memory:
    def __init__(self, stored: QuantizedTensor, first: Sequence[LayerKernel], home: torch.device) -> None:
        """`first` were prepared from `stored`, and read all its rows between them.

        `home` is its device, or the host for a weight that is streamed.
        """
        self._empty, self._device, self._home = replace(stored, fields={}), stored.device, home
        self._names, self._kernels = tuple(stored.fields), list[LayerKernel]()
        self._packs = [packs for kernel in first if kernel.settled for packs in kernel._packs.values()]
        self._reversal = reversal_of(tuple(each.request for each in self._packs), "w") if self._packs else None
        self._remainders = self._remainders_of(stored, self._rebuilt_of(stored))
        self._whole = {name: field.to(home) for name, field in stored.fields.items() if name not in self._remainders}
        for kernel in first:
            self.add(kernel)

    def add(self, kernel: LayerKernel) -> None:
        """A field that the kernel reads in place need no longer be rebuilt."""
        self._kernels.append(kernel)
        for name, field in fields_of("w", kernel._values).items():
            self._whole[name] = field
            self._remainders.pop(name, None)

    def stored(self, device: torch.device | None = None) -> QuantizedTensor:
        """With no device, on the kernels' own and without copies of the fields that are there already."""
        fields = {}
        for name in self._names:
            if name in self._whole:
                fields[name] = self._whole[name].to(device or self._device, copy=device is not None)
            else:
                assert self._reversal
                packed = [{key: value.to(self._device) for key, value in each.values.items()} for each in self._packs]
                field = self._reversal.rebuilt(name, packed, self._remainders[name].to(self._device))
                fields[name] = field.to(device or self._device)
        return replace(self._empty, fields=fields)

    def refill(self, stored: QuantizedTensor, keep_kernels: bool) -> bool:
        """Overwrites the values, unless the new ones call for other kernels. Then nothing changes, and it is False.

        With `keep_kernels`, the present kernels need only be right for the new values, and not also the best.
        """
        stored, values, repacked = stored.to(self._device), Values(), dict[int, Packs]()
        if not self._remainders.keys() <= set(self._rebuilt_of(stored)):
            return False
        add_value(values, "w", stored)
        for kernel, machine, packs in self._every_packing():
            if id(packs.values) not in repacked:
                start = packs.request if keep_kernels else packs.request.before_values
                if packs.values or start != packs.request:
                    new = pack(machine, start, kernel._values | values, may_skip_sorting=not keep_kernels)
                    if new.request != packs.request:
                        return False
                    repacked[id(packs.values)] = new
            elif repacked[id(packs.values)].faults & plans.preparation(packs.request).overflow_faults:
                return False
        writes = [(self._remainders[name], new) for name, new in self._remainders_of(stored, self._remainders).items()]
        writes += [(field, stored.fields[name]) for name, field in self._whole.items()]
        for kernel in self._kernels:
            writes += [(field, values[field_key("w", name)]) for name, field in fields_of("w", kernel._values).items()]
        for _, _, packs in self._every_packing():
            if new := repacked.get(id(packs.values)):
                writes += [(tensor, new.values[key]) for key, tensor in packs.values.items()]
                packs.faults = new.faults
        with torch.inference_mode():  # the memory may have been allocated in it
            for target, source in {id(target): (target, source) for target, source in writes}.values():
                target.copy_(source)
        return True

    @property
    def nbytes(self) -> int:
        held = [*self._whole.values(), *self._remainders.values()]
        held += [tensor for kernel in self._kernels for tensor in fields_of("w", kernel._values).values()]
        held += [tensor for _, _, packs in self._every_packing() for tensor in packs.values.values()]
        return distinct_bytes(held)

    def describe(self) -> str:
        kept = [f"{name} ({field.nbytes} bytes)" for name, field in self._whole.items()]
        kept += [f"part of {name} ({part.nbytes} bytes)" for name, part in self._remainders.items() if part.numel()]
        if not kept:
            return f"{self.nbytes} bytes on {self._home}; the stored layout is rebuilt from the packed tiles"
        why = "since a kernel reads it there, or the packed tiles do not determine it"
        return f"{self.nbytes} bytes on {self._home}; kept as stored, {why}: {', '.join(kept)}"

    def _rebuilt_of(self, stored: QuantizedTensor) -> list[str]:
        reversal = self._reversal
        return [name for name in reversal.gaps if reversal.undoes(name, stored.fields[name])] if reversal else []

    def _remainders_of(self, stored: QuantizedTensor, names: Iterable[str]) -> dict[str, Tensor]:
        reversal = self._reversal
        return {name: reversal.remainder(name, stored.fields[name]).to(self._home) for name in names if reversal}

    def _every_packing(self) -> Iterator[tuple[LayerKernel, Machine, Packs]]:
        """In the order in which they were made, so the kernel that packed comes before any that shares its tiles."""
        for kernel in self._kernels:
            yield from ((kernel, machine, packs) for (machine, _), packs in kernel._packs.items())
