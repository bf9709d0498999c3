"""The launches that encode one tensor: one for each wide reduction, and then one that stores it."""

from __future__ import annotations

from collections.abc import Mapping

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import Int, Size, op, product, walk
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Slot
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.passes.emit.signatures import Signature
from garrison_dsl.plan.encoding import CHUNK, MOST_THREADS_PER_RUN, Elementwise, Encoding, WideReduction
from garrison_dsl.plan.launch import Launch, Scratch
from garrison_dsl.plan.stages import MapStage

RUNS = Size("$runs")
_TRANSPOSED_ROWS = 16  # of 16-bit values, that is a whole sector of memory
_LONE_THREAD_ELEMENTS = 8192  # where a CTA is one thread, it takes enough work to be worth scheduling


def map_launches(
    name: str, encoding: Encoding, target: Target, tensors: Mapping[str, Tensor]
) -> tuple[list[Launch], list[Scratch]]:
    """The launches, and the tables of their reductions."""
    launches, tables = [], []
    for number, wide in enumerate(encoding.wide):
        entry_bytes = target.mean_bytes if wide.reduction.kind == "mean" else 4
        tables.append(Scratch(wide.table, wide.slots * entry_bytes, zeroed=True))
        launches.append(_launch(f"{name}_reduce{number}", encoding, wide, target, tensors))
    return [*launches, _launch(name, encoding, None, target, tensors)], tables


def _launch(
    name: str, encoding: Encoding, reduces: WideReduction | None, target: Target, tensors: Mapping[str, Tensor]
) -> Launch:
    elementwise, length = encoding.elementwise, encoding.elementwise.last_axis.extent
    threads = min(MOST_THREADS_PER_RUN, target.threads)
    threads_per_run = min(encoding.threads_per_run, threads)
    runs_per_row = Int(1) if encoding.run == length else simplify(op("cdiv", length, encoding.run))
    rows_together = _TRANSPOSED_ROWS if threads > 1 and _transposes(elementwise) else 1
    rows = op("cdiv", product(*(axis.extent for axis in elementwise.axes[:-1])), rows_together) * rows_together
    runs = simplify(product(rows, runs_per_row, op("min", length, 1)))
    runs_per_cta = threads // threads_per_run
    if threads == 1:
        runs_per_cta = max(_LONE_THREAD_ELEMENTS // max(interval(encoding.run)[1], 1), 1)
    signature = Signature(tensors)
    signature.read(elementwise.value, *elementwise.axes, *(encoding.in_chunk(each.body, 0) for each in encoding.local))
    if reduces:
        signature.read(
            *(encoding.in_chunk(each, i) for each in (reduces.reduction.body, reduces.slot) for i in range(CHUNK))
        )
        signature.tensor(reduces.table, written=True)
    else:
        signature.read(*(part for store in encoding.stores for part in (store.index, store.word)))
        signature.write(elementwise.tensor)
    if not isinstance(runs, Int):
        signature.derive({RUNS: runs})
    stage = MapStage(
        encoding=encoding,
        reduces=reduces,
        runs_per_row=runs_per_row,
        rows_together=rows_together,
        runs=runs if isinstance(runs, Int) else RUNS,
        runs_per_cta=runs_per_cta,
        threads_per_run=threads_per_run,
        threads=threads,
    )
    return signature.launch(name, stage, simplify(op("cdiv", runs, runs_per_cta)), exact=True)


def _transposes(elementwise: Elementwise) -> bool:
    """Whether neighbours in what it reads lie in neighbouring rows of what it writes."""
    if len(elementwise.axes) < 2:
        return False
    row, along = (axis.name for axis in elementwise.axes[-2:])
    reads = [each for each in walk(elementwise.value) if isinstance(each, Slot) and {row, along} <= each.indices]
    return bool(reads) and all(along not in each.subscripts[-1].indices for each in reads)
