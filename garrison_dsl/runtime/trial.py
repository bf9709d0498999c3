"""A kernel on random values of the right shapes, for checking and timing. The caller's own weights may be gone."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch

from garrison_dsl.plan.results import Emitted, Request
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.reference import Comparer, Comparison
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.launch import Call, Values, add_value
from garrison_dsl.runtime.machine import Machine
from garrison_dsl.runtime.preparation import Packs, pack
from garrison_dsl.runtime.timing import copies_needed
from garrison_dsl.tensors import Format, QuantizedTensor, bind_arguments, random_inputs


class Trial:
    def __init__(self, machine: Machine, request: Request, exact: bool = False) -> None:
        kernel, self._machine = request.kernel, machine
        inputs = random_inputs(kernel, {**request.sizes, **request.expected_sizes}, 0, machine.device, exact=exact)
        self._bound, self._values = bind_arguments(kernel, (), inputs), Values()
        for name, value in inputs.items():
            add_value(self._values, name, value)
        scalars = frozenset(argument.name for argument in kernel.arguments if not argument.shape)
        request = replace(request, numbers=scalars)
        packs = pack(machine, request, self._values) if request.prepared else Packs(request)
        self.request, self._copies = packs.request, [packs.values]
        self.is_alike = packs.request == request  # random values can suit another recipe than the caller's do

    def plan(self, tiling: Tiling | None = None) -> Emitted:
        return plans.emitted(self.request, tiling)

    def check(self, tiling: Tiling | None = None) -> Comparison:
        """Compare the kernel with the reference on the random values, and then on exact ones."""
        comparison = self._compare_at(tiling)
        if comparison.is_wrong or self._exact is None:
            return comparison
        return comparison.joined(self._exact._compare_at(tiling))

    def calls(self, tiling: Tiling) -> list[Callable[[], object]]:
        """The same call on enough copies of the packed weights to keep them out of L2."""
        packed: dict[str, torch.Tensor] = self._copies[0]
        wanted = copies_needed(sum(each.nbytes for each in packed.values()), self._machine.device)
        self._copies += [{key: each.clone() for key, each in packed.items()} for _ in range(wanted - len(self._copies))]
        call = self._call(tiling)
        return [partial(self._run, call, copy) for copy in self._copies]

    def _run(self, call: Call, packed: Values) -> torch.Tensor | QuantizedTensor:
        """Each run gets its own table of values, since a call leaves its output and its workspace there."""
        return call({**self._values, **packed})

    def _compare_at(self, tiling: Tiling | None) -> Comparison:
        return self._compare(self._run(self._call(tiling), self._copies[0]))

    @cached_property
    def _exact(self) -> Trial | None:
        """The same trial on exact inputs. It is None if they need another recipe, and so another kernel."""
        with warnings.catch_warnings(action="ignore"):
            exact = Trial(self._machine, self.request, exact=True)
        return exact if exact.is_alike else None

    @cached_property
    def _compare(self) -> Comparer:
        """Every tiling has the same error bound."""
        return Comparer(self.request.kernel, self._bound, self.plan().precision)

    def _call(self, tiling: Tiling | None) -> Call:
        return Call(
            self._machine, self.plan(tiling), self._bound.sizes, Format(self.request.kernel.output.tensor.format)
        )
