"""The launches that encode one tensor: one for each wide reduction, and then one that stores it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.addresses import locate
from garrison_dsl.ir.expr import Bitcast, Encoded, Expr, Int, Ranged, Reduce, Size, op, product, substitute, walk
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import Axis, Guarded, Pointer, Slot, bit_field, word
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import Linear, simplify
from garrison_dsl.ir.types import ElementType
from garrison_dsl.passes.emit.rotating import rotating_launch
from garrison_dsl.passes.emit.signatures import Signature
from garrison_dsl.passes.select.operands import Unfit
from garrison_dsl.passes.select.rotations import rotation_of
from garrison_dsl.plan.encoding import (
    MOST_HELD_CHUNKS,
    MOST_THREADS_PER_RUN,
    VECTOR_CHUNK,
    Encoding,
    Rotation,
    WideReduction,
)
from garrison_dsl.plan.launch import Launch, Scratch
from garrison_dsl.plan.stages import MapStage

RUNS = Size("$runs")
_TRANSPOSED_ROWS = 64  # of 16-bit values, that is a whole cache line
_GATHERED_RUN, _TRANSPOSED_GATHERED_RUN = 8192, 128
LONE_THREAD_ELEMENTS = 8192  # where a CTA is one thread, it takes enough work to be worth scheduling


def map_launches(
    name: str, encoding: Encoding, target: Target, tensors: Mapping[str, Tensor]
) -> tuple[list[Launch], list[Scratch]]:
    """The launches, and the tables of their reductions."""
    reductions = enumerate(encoding.wide)
    launches = [_launch(f"{name}_reduce{number}", encoding, wide, target, tensors) for number, wide in reductions]
    return [*launches, _launch(name, encoding, None, target, tensors)], tables_of(encoding, target)


def tables_of(encoding: Encoding, target: Target) -> list[Scratch]:
    sizes = (target.mean_bytes if wide.reduction.kind == "mean" else 4 for wide in encoding.wide)
    return [Scratch(wide.table, wide.slots * size, zeroed=True) for wide, size in zip(encoding.wide, sizes)]


def declare(signature: Signature, encoding: Encoding, reduces: WideReduction | None) -> None:
    """All that a launch reads and writes to store the tensor, or to fill the table of `reduces`."""
    elementwise = encoding.elementwise
    signature.read(elementwise.value, *elementwise.axes, *(encoding.in_chunk(each.body, 0) for each in encoding.local))
    if reduces:
        parts = reduces.reduction.body, reduces.slot
        signature.read(*(encoding.in_chunk(each, i) for each in parts for i in range(encoding.width)))
        signature.tensor(reduces.table, written=True)
    else:
        signature.read(*stored_parts(encoding))
        signature.write(elementwise.tensor)


def _launch(
    name: str, encoding: Encoding, reduces: WideReduction | None, target: Target, tensors: Mapping[str, Tensor]
) -> Launch:
    gathering = _for_gathering(encoding, reduces) if reduces and target.backend == "cuda" else None
    if rotation := _rotation(encoding, target, tensors):
        # Its threads keep their chunks, so only a maximum of the whole tensor has one slot for all of a warp.
        gathering = replace(encoding, local=()) if reduces and gathering and not reduces.slot.indices else None
    encoding = gathering or encoding
    elementwise, length = encoding.elementwise, encoding.elementwise.last_axis.extent
    threads = min(MOST_THREADS_PER_RUN, target.threads)
    threads_per_run, rows_together = min(encoding.threads_per_run, threads), 1
    if encoding.height > 1:
        threads_per_run, rows_together = min(threads_per_run, threads // encoding.height), encoding.height
        threads = threads_per_run * rows_together
    elif threads > 1 and elementwise.transposes:
        rows_together = _TRANSPOSED_ROWS
        if target.backend == "cuda":  # the fewer threads share a run, the more neighbours a warp reads at once
            threads_per_run = min(threads_per_run, max(threads_per_run // MOST_HELD_CHUNKS, 2))
    runs_per_row = Int(1) if encoding.run == length else simplify(op("cdiv", length, encoding.run))
    rows = op("cdiv", product(*(axis.extent for axis in elementwise.axes[:-1])), rows_together) * rows_together
    runs = simplify(product(rows, runs_per_row, op("min", length, 1)))
    runs_per_cta = threads // threads_per_run
    if threads == 1:
        runs_per_cta = max(LONE_THREAD_ELEMENTS // max(interval(encoding.run)[1], 1), 1)
    signature = Signature(tensors)
    declare(signature, encoding, reduces)
    if not isinstance(runs, Int):
        signature.derive({RUNS: runs})
    value = rotation.value if rotation else elementwise.value
    value = read_in_vectors(value, elementwise.last_axis, encoding.width, tensors, encoding.copied_types)
    stage = MapStage(
        encoding=encoding,
        value=value,
        reduces=reduces,
        run_has_one_slot=gathering is not None,
        runs_per_row=runs_per_row,
        rows_together=rows_together,
        runs=runs if isinstance(runs, Int) else RUNS,
        runs_per_cta=runs_per_cta,
        threads_per_run=threads_per_run,
        threads=threads,
    )
    if rotation:
        return rotating_launch(name, stage, rotation, signature, target)
    return signature.launch(name, stage, simplify(op("cdiv", runs, runs_per_cta)), exact=True)


def _rotation(encoding: Encoding, target: Target, tensors: Mapping[str, Tensor]) -> Rotation | None:
    try:
        return rotation_of(encoding, target, tensors)
    except Unfit:  # `explain` gives the reason
        return None


def has_one_slot_in_a_row(encoding: Encoding, wide: WideReduction) -> bool:
    """Whether it is a maximum that runs of any length can gather before they go to its table."""
    last, needed = encoding.elementwise.last_axis, walk(wide.reduction.body, wide.slot)
    varies = last.name in wide.slot.indices or any(isinstance(each, Encoded | Reduce) for each in walk(wide.slot))
    return wide.reduction.kind != "mean" and not varies and not any(each in encoding.local for each in needed)


def _for_gathering(encoding: Encoding, wide: WideReduction) -> Encoding | None:
    """Such a maximum is taken over long runs, each of which then needs one atomic."""
    if not has_one_slot_in_a_row(encoding, wide):
        return None
    last = encoding.elementwise.last_axis
    longest = _TRANSPOSED_GATHERED_RUN if encoding.elementwise.transposes else _GATHERED_RUN
    run = last.extent if interval(last.extent)[1] <= longest else Int(longest)
    return replace(encoding, run=run, local=(), height=1) if isinstance(run, Int) else None


def stored_parts(encoding: Encoding) -> list[Expr]:
    """All that storing a chunk computes, besides the elements' values."""
    stores = (part for store in encoding.stores for part in (store.index, store.word, *store.more_words))
    return [*(encoding.in_chunk(each.body, 0) for each in encoding.local), *stores]


def read_in_vectors(
    value: Expr,
    last: Axis | Ranged,
    width: int,
    tensors: Mapping[str, Tensor],
    copied_types: Collection[ElementType] = (),
) -> Expr:
    """The value, with each read of aligned neighbours along the row taken from a 16-byte load."""
    if width != VECTOR_CHUNK or any(isinstance(each, Guarded) for each in walk(value)):
        return value
    reads: dict[Expr, Expr] = {}
    for slot in walk(value):
        if not isinstance(slot, Slot) or slot.type.bits not in (8, 16, 32) or slot.type in copied_types:
            continue
        place, bits = locate(tensors[slot.tensor], slot), slot.type.bits
        if place.element_index is None:
            continue
        start, per_vector, per_word = simplify(place.element_index - last), 128 // bits, 32 // bits
        if last.name not in start.indices and Linear.of(start).divisor % per_vector == 0:
            vector = start // per_vector + last // per_vector
            code = word("ld_global_word", Pointer(place.key), vector, last % per_vector // per_word)
            reads[slot] = Bitcast(slot.type, bit_field(code, last % per_word * bits, bits) if bits < 32 else code)
    return substitute(value, reads)
