"""The shared memory, registers and tensor memory that a tiling of the tensor-core kernel takes."""

from __future__ import annotations

import math

from garrison_dsl.passes.schedule import tensor_memory
from garrison_dsl.plan.operands import CHUNK_BYTES, SWIZZLE_BYTES, Boxes, OperandPlan, StoredMatrix
from garrison_dsl.plan.packing import HALF_K_TILE, K_TILE, PACKED_ROWS, WARP_ROWS, tables_of
from garrison_dsl.plan.resources import TCGEN05_M, Parts, Registers, SharedBuffer, SharedMemory
from garrison_dsl.plan.results import Packed, TensorCores
from garrison_dsl.plan.tiling import WARP, WARPGROUP, Tiling

_SPARE_REGISTERS = 28  # for addresses, counters and temporaries
_SWIZZLE_ALIGNMENT = 1024  # the swizzle repeats every eight rows, and is a function of the address


def cores_of(plan: Packed) -> TensorCores:
    assert plan.tensor_cores
    return plan.tensor_cores


def shared_memory(plan: Packed, tiling: Tiling) -> SharedMemory:
    """Here and below, the plan is routed for the tiling."""
    cores, a = cores_of(plan), plan.a_plans[0]
    stages, products, tiles = tiling.stages, len(plan.gemms), tiling.block_n // PACKED_ROWS
    box = SWIZZLE_BYTES * 8 // a.bits  # the elements along K in a TMA box
    boxes = max(tiling.k_tile // box, 1)

    def in_boxes(name: str, operand: OperandPlan, cut: Boxes) -> SharedBuffer:
        bits = 8 if operand.smem_dtype == "uint8" else operand.bits
        shape = stages, cut.count, cut.lines, cut.line_bytes * 8 // bits
        return SharedBuffer(name, shape, operand.smem_dtype, bits, _SWIZZLE_ALIGNMENT)

    def boxes_of(operand: OperandPlan, rows: int) -> Boxes:
        if isinstance(operand.origin, StoredMatrix):
            return operand.origin.boxes(rows, tiling.k_tile)
        return Boxes(boxes, rows, operand.line_bytes)

    buffers = [in_boxes("a_smem", a, boxes_of(a, tiling.a_rows))]
    # A packed tile that threads decode is copied in one piece. Otherwise, codes and group fields lie apart.
    apart = [
        (number, b) for number, b in enumerate(plan.b_plans) if tiling.as_stored or b.route == "from shared memory"
    ]
    buffers += [in_boxes(f"b_codes{number}", b, boxes_of(b, tiling.block_n)) for number, b in apart]
    if tiling.out_stages:
        shape = tiling.slice_threads // WARP, tiling.out_stages, WARP_ROWS, SWIZZLE_BYTES // 4
        buffers.append(SharedBuffer("out_boxes", shape, "uint32", 32, _SWIZZLE_ALIGNMENT))
    if cores.instruction.uses_tensor_memory:
        buffers += tensor_memory.shared_buffers(plan, tiling)
    batch = scale_batch(plan) if not tiling.swapped else 0
    if batch:
        buffers += [SharedBuffer(name, (2,), "uint64", 64, 8) for name in ("mbar_scales_full", "mbar_scales_empty")]
    if a.scales:
        rows = -(-tiling.block_m // TCGEN05_M) * TCGEN05_M if a.scales.in_tensor_memory else tiling.block_m
        rows += 4 * bool(batch)  # a batch's K tiles are stored at once, so they must lie in different banks
        buffers.append(
            SharedBuffer("a_scales", (2 * batch or stages, K_TILE // a.scales.group_size, rows), a.scales.dtype, 32)
        )
    for number, b in apart:
        if b.recipe.field_bytes:
            shape = 2 * batch if batch and tiling.as_stored else stages, tiles, b.recipe.field_bytes
            buffers.append(SharedBuffer(f"b_fields{number}", shape, "uint8", 8))
    for number, b in enumerate(() if apart else plan.b_plans):
        # A bulk copy is slower where it starts a cache line, as a swizzled tile does, and lands inside one.
        alignment = SWIZZLE_BYTES if b.packing.swizzled else CHUNK_BYTES
        shape = stages, tiles, -(-b.tile_bytes // alignment) * alignment
        buffers.append(SharedBuffer(f"b_packed{number}", shape, "uint8", 8, alignment))
    buffers += [SharedBuffer(name, (stages,), "uint64", 64, 8) for name in ("mbar_full", "mbar_empty")]
    if groups := cores.matrices.groups:
        columns = ("group_rows", "group_start", "group_first_tile")
        buffers += [SharedBuffer(name, (groups + 1,), "int32", 32, 4) for name in columns]
        buffers.append(SharedBuffer("warp_totals", (WARP,), "int32", 32, 4))
    tables = tables_of(b.recipe for b in plan.b_plans)
    for number, table in enumerate(tables):
        buffers.append(SharedBuffer(f"table{number}", (table.rows * table.row_bytes(tiling.pair_table),), "uint8", 8))
    if tiling.pair_table and not tables:
        # Each lane has its own copy of each entry, so look-ups never meet in a bank.
        buffers.append(SharedBuffer("pair_table", (16 << plan.recipes[0].bits, WARP), "uint32", 32))
    if tiling.k_slices > 1:
        at_once = math.gcd(products * tiling.mma_tiles * tiling.mma_n // 2, 16 if tiling.swapped else 8)
        shape = tiling.k_slices - 1, at_once // 4, tiling.slice_threads, 4
        buffers.append(SharedBuffer("slice_sums", shape, "float32", 32))
    if cores.encoding:
        buffers.append(SharedBuffer("out_smem", (min(tiling.block_m, 16), tiling.block_n + 4), "float32", 32))
    return SharedMemory(tuple(buffers))


def scale_batch(plan: Packed) -> int:
    """How many K tiles' scales an unswapped kernel loads at a time, or 0 if threads load none."""
    promotion = cores_of(plan).promotion
    return 8 * promotion // K_TILE if promotion and (plan.a_plans[0].scales or producers_fill_fields(plan)) else 0


def loading_warps(plan: Packed, tiling: Tiling) -> int:
    """The warps that fill a stage together."""
    return producer_warps(plan, tiling) if tiling.producers else tiling.slice_threads // WARP


def producer_warps(plan: Packed, tiling: Tiling) -> int:
    if not tiling.swapped:  # the rest of the warpgroup loads the scales
        return 1 if plan.a_plans[0].copy == "TMA" else 2 if scale_batch(plan) else 4
    if not plan.request.target.has_tma or producers_fill_fields(plan):
        return 4
    return min(max(tiling.block_m // 16, 1), 4) if _producers_move_data(plan) else 1


def registers(plan: Packed, tiling: Tiling) -> Registers:
    """Only a whole warpgroup of producers can give up the registers that it does not need."""
    target = plan.request.target
    warps_per_file = -(-tiling.threads // WARP * tiling.ctas_per_sm // 4)  # an SM has four register files
    at_launch = min(target.registers // 4 // WARP // warps_per_file // 8 * 8, 255)
    kept = 40 if _producers_move_data(plan) or cores_of(plan).matrices.groups else 24
    kept = 56 if producers_fill_fields(plan) or (plan.a_plans[0].scales and not tiling.swapped) else kept
    kept = kept if target.has_tma else 88  # its threads hold the addresses of both operands
    if tiling.family == "tcgen05":
        kept = tensor_memory.producer_registers(tiling)
    if not target.has_setmaxnreg or tiling.producers % WARPGROUP or not kept < at_launch < 232:
        return Registers(at_launch, producer=at_launch, consumer=at_launch)
    consumer = (at_launch + (at_launch - kept) * tiling.producers // tiling.consumers) // 8 * 8
    return Registers(at_launch, producer=kept, consumer=min(consumer, 240))


def needed_registers(plan: Packed, tiling: Tiling) -> int:
    """An estimate for a consumer thread, made to agree with where ptxas starts to spill."""
    sides, accumulators = len(cores_of(plan).side_sums), len(plan.gemms) * tiling.mma_tiles * tiling.mma_n // 2
    after = accumulators + min(tiling.mma_n // 8, 4) * (4 + 4 * sides * tiling.mma_tiles) + 8 * tiling.mma_tiles
    return max(_main_loop_registers(plan, tiling), after + _SPARE_REGISTERS if sides else 0)


def _main_loop_registers(plan: Packed, tiling: Tiling) -> int:
    promotion, bits = cores_of(plan).promotion, cores_of(plan).instruction.bits
    tiles = len(plan.gemms) * tiling.mma_tiles
    accumulators = tiles * tiling.mma_n // 2
    if tiling.family == "tcgen05":
        return accumulators * (2 if promotion else 1) + _SPARE_REGISTERS + 12
    if not tiling.swapped:
        parts = parts_of(plan, tiling)
        scales = 4 * tiles * (K_TILE // promotion - 1) if promotion else 0
        return accumulators + (parts.registers if parts else 0) + scales + _SPARE_REGISTERS - 4
    scales = 4 * (K_TILE // promotion - 1) if promotion else 0
    if parts := parts_of(plan, tiling):
        scales = scales - 4 if accumulators == 128 else 0
        return accumulators + parts.registers + parts.sets * 2 * bits + scales + _SPARE_REGISTERS
    fragments = tiles * bits * (2 if tiling.family == "wgmma" or promotion else 1)
    if tiling.mma_tiles == 4:
        fragments = fragments * tiling.block_k // HALF_K_TILE
    decoding = max(each.bits + 2 * len(each.group_fields) + (6 if each.kind == "table" else 0) for each in plan.recipes)
    decoding += 8 * tiling.as_stored
    needed = (
        accumulators * (2 if promotion else 1) + fragments + min(decoding, 12 + 8 * tiling.as_stored) + _SPARE_REGISTERS
    )
    if tiling.family == "mma":
        # ptxas loads the activations of several mma.sync ahead, and spills to do so.
        needed += scales + (28 if tiling.block_m > 32 else 14 if tiling.block_m == 32 else 0)
    return needed


def widest_instruction(plan: Packed, tiling: Tiling) -> int:
    """ptxas fits each wgmma into the registers of the launch, however many `setmaxnreg` gives the consumers later."""
    if tiling.family == "mma" and not plan.request.target.has_tma:  # beyond them, it copies accumulators back and forth
        return len(plan.gemms) * tiling.mma_tiles * tiling.mma_n // 2 + 48
    if tiling.family != "wgmma":
        return 0
    parts = parts_of(plan, tiling)
    return (parts.rows if parts else tiling.mma_n) // 2 + 32


def parts_of(plan: Packed, tiling: Tiling) -> Parts | None:
    promotion, recipe = cores_of(plan).promotion, plan.recipes[0]
    if not promotion or tiling.family != "wgmma":
        return None
    if not tiling.swapped:
        columns = 128 if tiling.block_n % 128 == 0 else tiling.block_n
        by_column = bool(recipe.scales) and not all(each.shares_scales for each in plan.recipes)
        return Parts(columns, sets=1, rows_ahead=columns * by_column, looks_ahead=False)
    rows, tiles = min(tiling.block_m, 128), len(plan.gemms) * tiling.mma_tiles
    several_runs = promotion < K_TILE
    sets = 2 if rows <= 64 and (tiles > 1 or several_runs) else 1
    if plan.a_plans[0].scales is None:
        return Parts(rows, sets, rows_ahead=0, looks_ahead=tiles <= sets)
    has_room = tiles * tiling.block_m <= (64 if several_runs else 128)
    is_lean = tiles == 1 and not several_runs and (not recipe.scales or recipe.shares_scales)
    rows_ahead = 0
    if has_room:
        rows_ahead = rows
    elif is_lean:
        rows_ahead = rows // 2
    return Parts(rows, sets, rows_ahead, looks_ahead=False)


def producers_fill_fields(plan: Packed) -> bool:
    return any(isinstance(b.origin, StoredMatrix) and b.recipe.group_fields and not b.scale_words for b in plan.b_plans)


def _producers_move_data(plan: Packed) -> bool:
    """Whether the producers' threads copy or compute anything themselves, rather than leave it all to TMA."""
    a = plan.a_plans[0]
    return a.copy != "TMA" or a.scales is not None
