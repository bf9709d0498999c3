"""How a block of the tuned kernel divides its shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from garrison_dsl.ir.expr import Int
from garrison_dsl.ir.packing import BLOB_DEPTH, BLOB_ROWS
from garrison_dsl.ir.plan import Packed, Tuned
from garrison_dsl.ir.tiling import Tiling
from garrison_dsl.templates.encoding import Encoding

SWIZZLE_BYTES = 128  # rows are stored in boxes this wide, with each row's 16-byte pieces permuted by the row
MOST_WARPS = 32


@dataclass(frozen=True)
class SharedMemory:
    """Byte offsets. A `*_bytes` is the size of one stage's part."""

    row_bytes: int
    weights: int
    weight_bytes: int
    scales: int
    scale_bytes: int
    barriers: int
    table: int  # three rows of `groups + 1` integers, then one integer a warp
    outputs: int
    total: int

    @staticmethod
    def of(plan: Packed, tuned: Tuned, tiling: Tiling, encodes_output: bool) -> SharedMemory:
        source, groups = tuned.source, tuned.matrices.groups
        row_bytes = tiling.block_m * BLOB_DEPTH * tuned.instruction.bits // 8
        weight_bytes = sum(packing.blob_bytes for packing in plan.packings) * tiling.block_n // BLOB_ROWS
        scale_bytes = 0 if source.scale is None else tiling.block_m * BLOB_DEPTH // source.scale_grain * 4
        weights = tiling.stages * row_bytes
        scales = weights + tiling.stages * weight_bytes
        barriers = scales + tiling.stages * scale_bytes
        table = barriers + tiling.stages * 16
        outputs = table + (-(-(3 * (groups + 1) + MOST_WARPS) // 4) * 16 if groups else 0)
        total = outputs + encodes_output * output_rows(tiling) * output_pitch(tiling) * 4
        return SharedMemory(row_bytes, weights, weight_bytes, scales, scale_bytes, barriers, table, outputs, total)


def output_rows(tiling: Tiling) -> int:
    """An output that is encoded passes through shared memory this many rows at a time."""
    return min(tiling.block_m, 16)


def output_pitch(tiling: Tiling) -> int:
    return tiling.block_n + 4


def needs_encoding(plan: Packed) -> bool:
    """Whether the output is more than one value to a store."""
    element = plan.epilogue.tensor.format.element
    return element is None or element.bits < 8


def fused_encoding(plan: Packed) -> Encoding | None:
    """The output's encoding, if all that it reduces over lies within a tile."""
    if plan.tuned is None or not needs_encoding(plan):
        return None
    encoding = Encoding.of(plan.epilogue)
    scattered = plan.tuned.transposed and plan.column_operands[0].group_index is not None
    fits = isinstance(encoding.run, Int) and encoding.run.value > 0 and 128 % encoding.run.value == 0
    return encoding if fits and not encoding.wide and not scattered else None
