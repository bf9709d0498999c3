"""The cost model: how long a tiling of the tensor-core kernel should take, and which resource sets that time."""

from __future__ import annotations

import math
from collections import defaultdict

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import Target
from garrison_dsl.passes.schedule.problem import Problem, m_tiles_of
from garrison_dsl.passes.schedule.rates import RATES, Rates
from garrison_dsl.plan.operands import CHUNK_BYTES
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS
from garrison_dsl.plan.resources import TCGEN05_M
from garrison_dsl.plan.tiling import WARP, WARPGROUP, Estimate, Tiling
from garrison_dsl.plan.work import partials_bytes, rasterization_group, tags_every_packet

_BANK_BYTES = 128  # what shared memory's 32 banks deliver in a clock


def estimate(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, rates: Rates = RATES
) -> Estimate:
    tiles, depth = problem.tiles(tiling), problem.k_tiles_of(tiling)
    is_all_stream_k = problem.is_gathered and tiling.split_k > 1
    waves, shared_tiles = (0, tiles) if is_all_stream_k else divmod(tiles, tiling.ctas)
    peers = max(min(tiling.ctas, shared_tiles * tiling.split_k), 1)
    k_tiles_of_a_peer = math.ceil(shared_tiles * depth / peers)

    clocks, causes = 0.0, defaultdict[str, float](float)
    for k_tiles, active in ((waves * depth, tiling.ctas), (k_tiles_of_a_peer, peers)):
        costs = _memory_costs(problem, tiling, instruction, target, active, rates)
        if instruction.uses_tensor_memory:
            costs |= _tensor_memory_costs(problem, tiling, instruction, rates)
        else:
            costs |= (_swapped_costs if tiling.swapped else _unswapped_costs)(
                problem, tiling, instruction, target, active, rates
            )
        overlap = rates.overlap if tiling.swapped else rates.unswapped_overlap
        on_chip = _norm([cost for name, cost in costs.items() if name != "DRAM"], overlap)
        clocks += k_tiles * _norm([costs["DRAM"], on_chip], rates.dram_overlap)
        for name, cost in costs.items():
            causes[name] += k_tiles * cost

    per_output = (
        rates.store_clocks if tiling.swapped else rates.unswapped_store_clocks * (1 if tiling.out_stages else 12)
    )
    per_output += rates.merge_clocks * problem.products * (tiling.k_slices - 1)
    boxes = tiling.mma_tiles * tiling.block_n // PACKED_ROWS if tiling.out_stages else 0
    waiting = rates.box_wait_clocks * max(boxes - tiling.out_stages, 0)
    epilogues = waves + math.ceil(shared_tiles / peers)
    if instruction.uses_tensor_memory and not problem.promotion:
        epilogues = 1  # the others overlap the next tile's main loop
    clocks += epilogues * (rates.tile_clocks + waiting + tiling.block_m * tiling.block_n * per_output)

    ctas_per_sm = math.ceil(min(tiling.ctas, tiles * tiling.split_k) / target.sm_count)
    fixed_us = rates.launch_us + rates.routing_us * problem.depends_on_data
    fixed_us += (rates.cta_us + rates.table_us * tiling.pair_table) * ctas_per_sm
    fixed_us += rates.cluster_us * (tiling.cluster > 1) + rates.unswapped_us * (not tiling.swapped)
    fixed_us += problem.copies * rates.launch_us + problem.copied_bytes * rates.copy_cost / target.dram_bytes_per_us
    if shared_tiles and (peers > shared_tiles or shared_tiles % peers):
        fixup_clocks, fixup_us = _fixup(problem, tiling, shared_tiles, peers, rates)
        clocks, fixed_us = clocks + fixup_clocks, fixed_us + fixup_us
    causes["launch"] = fixed_us * target.clocks_per_us
    return Estimate(fixed_us + clocks / target.clocks_per_us, max(causes, key=causes.__getitem__))


def _fixup(problem: Problem, tiling: Tiling, tiles: int, peers: int, rates: Rates) -> tuple[float, float]:
    """The clocks that partial accumulators take to travel, and the microseconds of waiting for them."""
    size, is_tagged = partials_bytes(problem.products, tiling), tags_every_packet(problem.products, tiling)
    if peers % tiles:  # the CTAs' shares cross the ends of tiles, so nearly every CTA sends
        peers_of_a_tile, senders = math.ceil(peers / tiles) + 0.5, peers
    else:
        peers_of_a_tile, senders = peers / tiles, peers - tiles
    clocks = peers_of_a_tile * size * (rates.tagged_cost if is_tagged else 1) / rates.partial_bytes_per_clock
    clocks += senders * size / rates.partial_bytes_per_clock_in_all
    return clocks, (rates.tagged_fixup_us if is_tagged else rates.fixup_us) + rates.peer_us * peers_of_a_tile


def _norm(costs: list[float], order: float) -> float:
    return sum(cost**order for cost in costs) ** (1 / order)


def _reuse(problem: Problem, tiling: Tiling) -> float:
    """How many M tiles read the same weights at about the same time."""
    n_tiles = math.ceil(problem.columns / tiling.block_n)
    side_by_side = max(rasterization_group(tiling, problem.is_gathered), tiling.ctas / n_tiles)
    return min(m_tiles_of(problem.rows, problem.spread, tiling.block_m), side_by_side)


def _stage_bytes(problem: Problem, tiling: Tiling, instruction: Instruction) -> tuple[float, float]:
    """Of A and of B."""
    a_bytes = min(tiling.a_rows, problem.rows) * tiling.k_tile * instruction.bits / 8
    return a_bytes, tiling.block_n / PACKED_ROWS * problem.packed_tile_bytes * tiling.k_tile / K_TILE


def _is_asynchronous(problem: Problem, tiling: Tiling) -> bool:
    return tiling.family != "mma" and not problem.promote_instructions and tiling.k_slices == 1


def _memory_costs(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, active: int, rates: Rates
) -> dict[str, float]:
    """Here and below, the clocks that each resource needs while `active` CTAs each take one K tile."""
    ctas_per_sm, (a_bytes, b_bytes) = math.ceil(active / target.sm_count), _stage_bytes(problem, tiling, instruction)
    dram = target.dram_bytes_per_us * rates.dram_efficiency / target.clocks_per_us
    if target.has_dependent_launch and ctas_per_sm > 1:
        # CTAs may crowd onto the first SMs that fall free, so a small grid counts on the bandwidth of only those.
        of_one_sm = max(rates.full_sm_bytes_per_clock, dram / target.sm_count)
        dram = min(dram, active / ctas_per_sm * of_one_sm)
    dram /= 1 + rates.idle_share * max(1 - active / target.sm_count, 0)
    dram /= 1 + rates.cluster_idle_share * (tiling.cluster > 1)
    from_dram = rates.reread_share + (1 - rates.reread_share) / _reuse(problem, tiling)
    l2_clocks_per_byte = max(ctas_per_sm / rates.l2_bytes_per_clock, active / rates.l2_bytes_per_clock_in_all)
    # A running wgmma lets go of a stage only partway through the next.
    stages_in_flight = tiling.stages - (1.6 if _is_asynchronous(problem, tiling) else tiling.k_slices)
    latency = rates.memory_latency if tiling.swapped else rates.unswapped_memory_latency
    rows_of_scales = min(tiling.block_m / WARP, 1) if problem.a_scales else 0  # more rows get more producer warps
    scale_latency = max(rates.field_latency * problem.fills_fields, rates.row_scale_latency * rows_of_scales)
    copying = _copying(problem, tiling, instruction, rates) if tiling.producers else 0
    return {
        "DRAM": active * b_bytes * from_dram / dram,
        "L2": (a_bytes + b_bytes) * l2_clocks_per_byte,
        "too few stages": latency / stages_in_flight,
        "loading scales": scale_latency * tiling.swapped,
        "issuing copies": copying * rates.copy_latency,
    }


def _copying(problem: Problem, tiling: Tiling, instruction: Instruction, rates: Rates) -> float:
    """The instructions of a warp that fills a stage by cp.async, or 0 if TMA does it all."""
    size = sum(each * copies for each, copies in zip(_stage_bytes(problem, tiling, instruction), problem.threads_copy))
    threads = min(tiling.producers, WARPGROUP) or tiling.slice_threads
    return rates.copy_overhead + rates.copy_issue * size / CHUNK_BYTES / threads if size else 0


def _contention(problem: Problem, tiling: Tiling, instruction: Instruction, rates: Rates) -> float:
    """Tensor cores that are fed from shared memory lose some clocks to each load, however well it is hidden."""
    a_bytes, b_bytes = _stage_bytes(problem, tiling, instruction)
    multicast = a_bytes if tiling.cluster_n > 1 else b_bytes if tiling.cluster_m > 1 else 0
    loaded = a_bytes + b_bytes - multicast * (1 - rates.multicast_share)
    return loaded / rates.contended_bytes_per_clock + rates.row_scale_clocks * tiling.block_m * problem.a_scales


def _tensor_memory_costs(problem: Problem, tiling: Tiling, instruction: Instruction, rates: Rates) -> dict[str, float]:
    """The rates of decoding and promotion were fitted on SM90, and are taken to hold for the same work here."""
    a_bytes, b_bytes = _stage_bytes(problem, tiling, instruction)
    lines, row_bytes = problem.products * tiling.block_n, K_TILE * instruction.bits // 8
    shared_bytes = a_bytes + b_bytes + lines // TCGEN05_M * (TCGEN05_M + tiling.a_rows) * row_bytes
    groups, decoding = tiling.decoders // WARPGROUP, 0.0
    if groups:
        shared_bytes += b_bytes + lines * (row_bytes + tiling.pair_table * 2 * K_TILE)
        issued = problem.decode_instructions + rates.table_cost * problem.table_instructions * (not tiling.pair_table)
        issued += rates.gather_cost * tiling.as_stored * problem.packed_tile_bytes / 512
        decoding = issued * tiling.block_n / PACKED_ROWS / groups + rates.k_tile_overhead
    promoting = rates.promote_cost * problem.promote_instructions * lines * tiling.block_m / tiling.consumers
    return {
        "tensor cores": lines * tiling.block_m * K_TILE / instruction.macs_per_clock,
        "decode instructions": (groups * decoding + tiling.warpgroups * promoting) * rates.issue_cost,
        "shared memory": shared_bytes / _BANK_BYTES,
        "too few warps": max(decoding, promoting) * rates.warp_latency + rates.k_tile_latency,
    }


def _unswapped_costs(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, active: int, rates: Rates
) -> dict[str, float]:
    tiles, row_bytes = problem.products * tiling.block_m // PACKED_ROWS, tiling.k_tile * instruction.bits // 8
    tensor_clocks = tiles * PACKED_ROWS * tiling.block_n * tiling.k_tile / instruction.macs_per_clock
    parts = 2 if problem.promote_instructions and tiling.block_n == 256 else 1
    read_bytes = tiles * (parts * PACKED_ROWS + tiling.block_n) * row_bytes
    # While one warpgroup promotes, the others must keep the tensor cores busy.
    promotions = K_TILE / problem.promotion if problem.promotion else 0
    per_accumulator = promotions * (
        1 + rates.column_scale_cost * bool(problem.b_scales) + 2 * instruction.sums_integers
    )
    fmas = tiles * per_accumulator * tiling.block_n / 2
    promoting = fmas * rates.unswapped_promote_cost + tiles * promotions * parts * rates.part_latency
    return {
        "tensor cores": tensor_clocks * rates.unswapped_slowdown + _contention(problem, tiling, instruction, rates),
        "shared memory": (read_bytes + sum(_stage_bytes(problem, tiling, instruction)))
        / rates.unswapped_shared_bytes_per_clock,
        "promotion": (fmas + tiling.warpgroups * rates.unswapped_k_tile_overhead) * rates.unswapped_issue_cost,
        "too few warps": (tensor_clocks + promoting + tiling.warpgroups * rates.unswapped_k_tile_latency)
        / (tiling.warpgroups * tiling.k_slices),
    }


def _swapped_costs(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, active: int, rates: Rates
) -> dict[str, float]:
    ctas_per_sm, packed_tiles = math.ceil(active / target.sm_count), tiling.block_n // PACKED_ROWS
    row_bytes, (a_bytes, b_bytes) = K_TILE * instruction.bits // 8, _stage_bytes(problem, tiling, instruction)

    mmas = problem.products * K_TILE / instruction.k
    mma_clocks = PACKED_ROWS * tiling.block_m * instruction.k / instruction.macs_per_clock
    issued = problem.decode_instructions + rates.table_cost * problem.table_instructions * (not tiling.pair_table)
    issued += rates.transposing_cost * problem.transposed_registers
    issued += rates.gather_cost * tiling.as_stored * problem.packed_tile_bytes / 512
    issued += rates.promote_cost * problem.promote_instructions * problem.products * tiling.block_m / 2
    issued += rates.row_scale_cost * bool(problem.promotion) * problem.a_scales * tiling.block_m / 4
    per_warp = rates.k_tile_overhead + (0 if tiling.producers else _copying(problem, tiling, instruction, rates))
    if instruction.family == "mma":  # each warp reads all of A, once for all of its tiles
        issued += rates.mma_issue * mmas * tiling.block_m / 8
        per_warp += rates.ldmatrix_issue * tiling.block_m * row_bytes / 512
        tensor_clocks, reads_of_a = rates.mma_slowdown * mma_clocks * mmas, rates.ldmatrix_reads * tiling.warpgroups
    else:
        issued += rates.wgmma_issue * mmas
        tensor_clocks = rates.tensor_slowdown * max(mma_clocks, rates.shortest_wgmma) * mmas
        reads_of_a = problem.products * packed_tiles
    per_warp += issued * tiling.mma_tiles
    waiting = (
        (rates.running_share if _is_asynchronous(problem, tiling) else rates.pause_share)
        * tiling.mma_tiles
        * tensor_clocks
    )

    # A register of A's scales takes a warp as long to read as 128 bytes would.
    scales_read = problem.products * tiling.block_m * 128 * problem.a_scales
    look_ups = (tiling.pair_table or problem.bank_conflicts) * problem.products * PACKED_ROWS * K_TILE * 2
    shared_bytes = (
        2 * b_bytes + a_bytes + reads_of_a * tiling.block_m * row_bytes + packed_tiles * (scales_read + look_ups)
    )

    return {
        "tensor cores": ctas_per_sm * packed_tiles * tensor_clocks,
        "decode instructions": ctas_per_sm * tiling.warpgroups * per_warp * rates.issue_cost,
        "shared memory": ctas_per_sm * shared_bytes / rates.shared_bytes_per_clock,
        "too few warps": (per_warp * rates.warp_latency + rates.k_tile_latency + waiting) / tiling.k_slices,
    }
