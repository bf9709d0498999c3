"""How many registers a thread of the tuned kernel has, and about how many it needs."""

from __future__ import annotations

from garrison_dsl.hardware.targets import Target
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import Packed, TensorCores
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.tuned.producer import has_thread_work
from garrison_dsl.templates.tuned.promotion import parts_of

_SPARE = 28  # for addresses, counters and temporaries


def launch_registers(target: Target, tiling: Tiling) -> int:
    """What each thread gets at the launch. Warps are dealt to four register files."""
    warps_per_file = -(-tiling.threads // 32 * tiling.ctas_per_sm // 4)
    return min(target.registers // 4 // 32 // warps_per_file // 8 * 8, 255)


def producer_registers(tuned: TensorCores) -> int:
    return 40 if has_thread_work(tuned) or tuned.matrices.groups else 24


def consumer_registers(target: Target, tuned: TensorCores, tiling: Tiling) -> int:
    """What a consumer has once a whole warpgroup of producers has given up what it does not need."""
    at_launch, kept = launch_registers(target, tiling), producer_registers(tuned)
    if not target.has_setmaxnreg or tiling.producers < 128 or not kept < at_launch < 232:
        return at_launch
    return min((at_launch + (at_launch - kept) * 128 // tiling.consumers) // 8 * 8, 240)


def needed_registers(plan: Packed, tuned: TensorCores, tiling: Tiling) -> int:
    tiles, bits = len(plan.gemms) * tiling.mma_tiles, tuned.instruction.bits
    sums, halves = tiles * tiling.block_m // 2, 2 if tiling.family == "wgmma" or tuned.promotion else 1
    scales = 4 * (K_TILE // tuned.promotion - 1) if tuned.promotion else 0
    if parts := parts_of(plan, tuned, tiling):
        return sums + parts.registers + parts.sets * 2 * bits + _SPARE + (scales - 4) * (sums == 128)
    sums *= 2 if tuned.promotion else 1
    decoding = max(recipe.bits + 2 * len(recipe.group_fields) + 6 * (recipe.kind == "table") for recipe in plan.recipes)
    # ptxas loads the rows of several mma.sync ahead, and spills to do so.
    row_fragments = (28 if tiling.block_m > 32 else 14) * (tiling.family == "mma" and tiling.block_m >= 32)
    scales *= tiling.family == "mma"
    return sums + scales + row_fragments + tiles * bits * halves + min(decoding, 12) + _SPARE


def widest_instruction(plan: Packed, tuned: TensorCores, tiling: Tiling) -> int:
    """ptxas fits each wgmma into the registers of the launch, however many the consumers claim later."""
    parts = parts_of(plan, tuned, tiling)
    return ((parts.rows if parts else tiling.block_m) // 2 + 32) * (tiling.family == "wgmma")
