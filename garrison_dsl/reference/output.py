"""The value of a kernel's output before it is rounded or encoded, and the intervals around it."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter

import torch
from torch import Tensor

from garrison_dsl.ir.expr import Sum, walk
from garrison_dsl.ir.kernels import Kernel
from garrison_dsl.ir.precision import Precision
from garrison_dsl.reference.intervals import Interval
from garrison_dsl.reference.reads import Call, IntervalReads, Reads
from garrison_dsl.reference.sums import evaluate_sum, hoist_constant_factors
from garrison_dsl.tensors.arguments import Bound, shape_at
from garrison_dsl.tensors.chunks import Chunk, chunks


def reference(kernel: Kernel, bound: Bound) -> Tensor:
    """The output in float64, on the tensors' device (the CPU for Metal). `let` tensors are encoded first."""
    call = Call(kernel, bound, bounded=False)
    value = hoist_constant_factors(kernel.output.value)
    sums = {node: evaluate_sum(call, node, None).value for node in walk(value) if isinstance(node, Sum)}
    result = torch.empty(shape_at(kernel.output.tensor, call.sizes), dtype=torch.float64, device=call.device)
    for chunk in chunks(result.shape, call.device):
        evaluate = Reads(call, call.positions(kernel.output, chunk), call.plain)
        for node, total in sums.items():
            evaluate.define(node, total[chunk])
        result[chunk] = evaluate(value)
    return result


class BoundedOutput:
    """The sums of a call, with the errors that `precision` allows them."""

    def __init__(self, call: Call, precision: Precision) -> None:
        self._call, self._value = call, hoist_constant_factors(call.kernel.output.value)
        self.sums = {node: evaluate_sum(call, node, precision) for node in walk(self._value) if isinstance(node, Sum)}
        totals = self.sums.values()
        self.is_exact = not any(total.errors and total.errors.worst.any() for total in totals)
        self.likeness = tuple(max((total.likeness[side] for total in totals), default=0.0) for side in range(2))

    def intervals(self, deviations: float) -> Iterator[tuple[Chunk, Interval]]:
        """Chunk by chunk, what a float32 epilogue may make of sums that are off by so many standard deviations."""
        call, output = self._call, self._call.kernel.output
        for chunk in chunks(shape_at(output.tensor, call.sizes), call.device):
            evaluate = IntervalReads(call, call.positions(output, chunk))
            for node, total in self.sums.items():
                assert total.errors
                middle, radius = total.value[chunk], total.errors.map(itemgetter(chunk)).radius(deviations)
                margin = radius.where(middle.isfinite(), 0.0)
                evaluate.define(node, Interval(middle, middle - margin, middle + margin).rounded())
            yield chunk, evaluate(self._value).map(Tensor.double)
