"""The value of a kernel's output before it is rounded or encoded."""

from __future__ import annotations

from collections.abc import Iterator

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
    """In float64, on the tensors' device (on the CPU for Metal). `let` tensors are encoded as the language says."""
    call = Call(kernel, bound, bounded=False)
    value = hoist_constant_factors(kernel.output.value)
    sums = {node: evaluate_sum(call, node, None)[0] for node in walk(value) if isinstance(node, Sum)}
    result = torch.empty(shape_at(kernel.output.tensor, call.sizes), dtype=torch.float64, device=call.device)
    for chunk in chunks(result.shape, call.device):
        evaluate = Reads(call, call.positions(kernel.output, chunk), call.plain)
        for node, total in sums.items():
            evaluate.define(node, total[chunk])
        result[chunk] = evaluate(value)
    return result


def output_intervals(call: Call, precision: Precision) -> Iterator[tuple[Chunk, Interval]]:
    """Chunk by chunk, what a float32 epilogue may make of sums that are as precise as `precision` says."""
    output = call.kernel.output
    value = hoist_constant_factors(output.value)
    sums = {node: evaluate_sum(call, node, precision) for node in walk(value) if isinstance(node, Sum)}
    for chunk in chunks(shape_at(output.tensor, call.sizes), call.device):
        evaluate = IntervalReads(call, call.positions(output, chunk))
        for node, (total, radius) in sums.items():
            assert radius is not None
            middle = total[chunk]
            margin = radius[chunk].where(middle.isfinite(), 0.0)
            evaluate.define(node, Interval(middle, middle - margin, middle + margin).rounded())
        yield chunk, evaluate(value).map(Tensor.double)
