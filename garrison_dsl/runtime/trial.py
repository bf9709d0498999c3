"""A kernel on random values of the right shapes, for checking and timing. The caller's own weights may be gone."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from garrison_dsl.passes.select import weight_names
from garrison_dsl.plan.results import Emitted, Request
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.reference import Comparer, Comparison
from garrison_dsl.runtime import plans
from garrison_dsl.runtime.checking import stored_lets
from garrison_dsl.runtime.launch import Call, Values, add_value
from garrison_dsl.runtime.machine import Machine
from garrison_dsl.runtime.preparation import Packs, pack
from garrison_dsl.runtime.timing import copies_needed
from garrison_dsl.runtime.updates import with_copies
from garrison_dsl.tensors import Format, bind_arguments, random_inputs


class Trial:
    def __init__(self, machine: Machine, request: Request, exact: bool = False) -> None:
        kernel, self._machine = request.kernel, machine
        inputs = random_inputs(kernel, request.all_sizes, 0, machine.device, exact=exact)
        self._bound, self._values = bind_arguments(kernel, (), inputs, request.all_sizes), Values()
        self._comparer: Comparer | None = None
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

    def calls(self, tiling: Tiling, draws: Sequence[Values] = ({},)) -> list[Callable[[], object]]:
        """The same call on enough copies of the weights to keep them out of L2. Each draw replaces some inputs."""
        packed: dict[str, torch.Tensor] = self._copies[0] or self._stored_weights()
        wanted = copies_needed(sum(each.nbytes for each in packed.values()), self._machine.device)
        self._copies += [{key: each.clone() for key, each in packed.items()} for _ in range(wanted - len(self._copies))]
        call, values = self._call(tiling), with_copies(self.request.kernel, self._values)
        # Each run gets its own table of values, since a call leaves its output and its workspace there.
        return [lambda own=draw | copy: self._run(call, values | own) for draw in draws for copy in self._copies]

    def _stored_weights(self) -> Values:
        names = weight_names(self.plan())
        return {
            key: each for key, each in self._values.items() if key.partition(".")[0] in names and torch.is_tensor(each)
        }

    def _run(self, call: Call, values: Values) -> Any:
        """The last statement's tensor."""
        kernel, result = self.request.kernel, call(values)
        return result[kernel.returned.index(kernel.output.tensor.name)] if kernel.returned else result

    def _compare_at(self, tiling: Tiling | None) -> Comparison:
        kernel, sizes = self.request.kernel, self._bound.sizes
        values = with_copies(kernel, self._values) | self._copies[0]
        output = self._run(self._call(tiling), values)
        if self._comparer is None:  # every tiling has the same error bound, and the same statements before its GEMM
            self._comparer = Comparer(kernel, self._bound, self.plan().precision, stored_lets(kernel, sizes, values))
        return self._comparer(output)

    @cached_property
    def _exact(self) -> Trial | None:
        """The same trial on exact inputs. It is None if they need another recipe, and so another kernel."""
        with warnings.catch_warnings(action="ignore"):
            exact = Trial(self._machine, self.request, exact=True)
        return exact if exact.is_alike else None

    def _call(self, tiling: Tiling | None) -> Call:
        formats = (Format(each.format) for each in self.request.kernel.outputs)
        return Call(self._machine, self.plan(tiling), self._bound.sizes, *formats)
