"""How a block of the tuned kernel divides its shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from garrison_dsl.ir.expr import Int
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS
from garrison_dsl.plan.results import Packed, TensorCores
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.encoding import Encoding

SWIZZLE_BYTES = 128  # rows are stored in boxes this wide, with each row's 16-byte pieces permuted by the row
MOST_WARPS = 32
TILE_COLUMNS, TENSOR_COLUMNS = 128, 512  # tcgen05: of the output in one instruction, and of tensor memory
SCALE_CHUNK_BYTES = 512  # tcgen05: a word for each of 128 rows, with rows 32 apart side by side


@dataclass(frozen=True)
class SharedMemory:
    """Byte offsets. A `*_bytes` is the size of one stage's part."""

    row_bytes: int
    tiles: int  # tcgen05: each warpgroup's two tiles of decoded weights for each sum
    tile_bytes: int
    weights: int
    weight_bytes: int
    scales: int
    scale_bytes: int
    barriers: int
    tile_barriers: int  # tcgen05
    table: int  # three rows of `groups + 1` integers, then one integer a warp
    pair_table: int
    merged: int  # where teams add up their sums
    outputs: int
    total: int

    @staticmethod
    def of(plan: Packed, tuned: TensorCores, tiling: Tiling, encodes_output: bool) -> SharedMemory:
        source, groups, instruction = tuned.source, tuned.matrices.groups, tuned.instruction
        line_bytes, tensor_memory = max(K_TILE * instruction.bits // 8, SWIZZLE_BYTES), tiling.family == "tcgen05"
        row_bytes = tiling.block_m * line_bytes
        tile_bytes = tensor_memory * (TILE_COLUMNS * line_bytes + 1024 * bool(instruction.scale))
        weight_bytes = sum(packing.packed_tile_bytes for packing in plan.packings) * tiling.block_n // PACKED_ROWS
        scale_bytes = 0 if source.scale is None else tiling.block_m * K_TILE // source.scale_group_size * 4
        if tensor_memory and instruction.scale:
            scale_bytes = -(-scale_bytes // SCALE_CHUNK_BYTES) * SCALE_CHUNK_BYTES
        tiles = tiling.stages * row_bytes
        scales = tiles + tiling.warpgroups * 2 * len(plan.gemms) * tile_bytes
        weights = scales + tiling.stages * scale_bytes
        barriers = weights + tiling.stages * weight_bytes
        tile_barriers = barriers + tiling.stages * 16
        table = tile_barriers + 128 * tensor_memory
        pair_table = table + (-(-(3 * (groups + 1) + MOST_WARPS) // 4) * 16 if groups else 0)
        merged = pair_table + (pair_table_bytes(plan) if tiling.pair_table else 0)
        outputs = merged + (tiling.consumers - tiling.slice_threads) * merged_at_once(len(plan.gemms), tiling) * 4
        total = outputs + encodes_output * output_rows(tiling) * output_pitch(tiling) * 4
        return SharedMemory(
            *(row_bytes, tiles, tile_bytes, weights, weight_bytes, scales, scale_bytes),
            *(barriers, tile_barriers, table, pair_table, merged, outputs, total),
        )


def pair_table_bytes(plan: Packed) -> int:
    """Each lane has its own copy of each entry, so look-ups never meet in a bank."""
    return (16 << plan.recipes[0].bits) * 32 * 4


def tensor_columns(plan: Packed, tiling: Tiling) -> tuple[int, int]:
    """The columns of tensor memory for a warpgroup's sums and two sets of block scales, and for the whole block."""
    sums, scaled = len(plan.gemms), bool(plan.tensor_cores and plan.tensor_cores.instruction.scale)
    own = -(-(sums * tiling.block_m + scaled * 2 * 4 * (sums + -(-tiling.block_m // 128))) // 16) * 16
    return own, max(32, 1 << (own * tiling.warpgroups - 1).bit_length())


def merged_at_once(sums: int, tiling: Tiling) -> int:
    """How many of a thread's sums its team hands over at a time."""
    return math.gcd(sums * tiling.mma_tiles * tiling.block_m // 2, 16)


def output_rows(tiling: Tiling) -> int:
    """An output that is encoded passes through shared memory this many rows at a time."""
    return min(tiling.block_m, 16)


def output_pitch(tiling: Tiling) -> int:
    return tiling.block_n + 4


def needs_encoding(plan: Packed) -> bool:
    """Whether the output is more than one value to a store."""
    element = plan.epilogue.tensor.format.element
    return element is None or element.bits < 8


def scatters_columns(plan: Packed) -> bool:
    """Whether a tile's columns go back to where act-order took them from."""
    return bool(plan.tensor_cores and plan.tensor_cores.transposed) and plan.b_operands[0].group_index is not None


def fused_encoding(plan: Packed) -> Encoding | None:
    """The output's encoding, if all that it reduces over lies within a tile."""
    if plan.tensor_cores is None or not needs_encoding(plan):
        return None
    encoding = Encoding.of(plan.epilogue)
    fits = isinstance(encoding.run, Int) and encoding.run.value > 0 and 128 % encoding.run.value == 0
    return encoding if fits and not encoding.wide and not scatters_columns(plan) else None
