"""For `schedule`: how long a tiling of the tuned kernel should take, and which resource sets that time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import Target
from garrison_dsl.passes.schedule.problem import Problem, m_tiles_of
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS
from garrison_dsl.plan.tiling import Estimate, Tiling
from garrison_dsl.plan.work import partials_bytes, rasterization_group, tags_every_packet


@dataclass(frozen=True)
class Rates:
    """Fitted together to times on an H100, so none is a measurement by itself. Times are in clocks, or as named."""

    launch_us: float = 1.56
    block_us: float = 0.0499  # for each block that a multiprocessor starts
    table_us: float = 0.141  # to fill a table of pairs
    routing_us: float = 1.69  # to find each matrix's rows
    overlap: float = 2.5  # the chip's resources combine as a norm of this order
    dram_overlap: float = 3.74  # and with DRAM, which the ring hides better, as one of this order
    # Memory
    reread_share: float = 0.138  # what it costs DRAM if several tiles of rows want the same weights
    dram_efficiency: float = 1.09
    idle_share: float = 0.102  # of DRAM's time, which is added as multiprocessors fall idle
    memory_latency: float = 666
    l2_bytes_per_clock: float = 99
    l2_bytes_per_clock_in_all: float = 10300
    shared_bytes_per_clock: float = 323
    # Instructions
    issue_cost: float = 1.57  # of a decode instruction
    table_cost: float = 1.18  # of a permute, against other decode instructions
    promote_cost: float = 1.51  # of a float32 instruction, likewise
    step_overhead: float = 14.9  # instructions
    mma_issue: float = 3.83  # instructions, with its share of the loads
    wgmma_issue: float = 6.53
    shortest_wgmma: float = 8.09
    tensor_slowdown: float = 0.873
    # The way of one warp through a step, when no other hides it
    warp_latency: float = 1.69  # of an instruction
    step_latency: float = 131
    pause_share: float = 0.28  # of a step's multiplies, where the warp waits for them
    running_share: float = 0.134  # the same, where it decodes meanwhile
    # The end of a tile
    tile_clocks: float = 214
    store_clocks: float = 0.024  # for each output
    merge_clocks: float = 0.0779  # for each sum of each team but the first
    sharing_us: float = 1.38
    tagged_us: float = 0.335
    tagged_cost: float = 2.38  # of a byte that is polled, against other partial sums
    partial_bytes_per_clock: float = 75.8
    partial_bytes_per_clock_in_all: float = 2400
    piece_us: float = 0.156  # for each block that shares a tile


RATES = Rates()


def estimate(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, rates: Rates = RATES
) -> Estimate:
    tiles, blocks = problem.tiles(tiling), tiling.ctas
    rounds, rest = (0, tiles) if problem.deals_runs and tiling.split_k > 1 else divmod(tiles, blocks)
    sharers = max(min(blocks, rest * tiling.split_k), 1)
    share = -(-rest * problem.steps // sharers)
    clocks, causes = 0.0, {}
    for steps, active in ((rounds * problem.steps, blocks), (share, sharers)):
        costs = _step_costs(problem, tiling, instruction, target, active, rates)
        on_chip = _norm([cost for name, cost in costs.items() if name != "DRAM"], rates.overlap)
        clocks += steps * _norm([costs["DRAM"], on_chip], rates.dram_overlap)
        causes = {name: causes.get(name, 0) + steps * cost for name, cost in costs.items()}
    outputs, together = tiling.block_m * tiling.block_n, -(-min(blocks, tiles * tiling.split_k) // target.sm_count)
    tile_end = rates.tile_clocks + outputs * (
        rates.store_clocks + rates.merge_clocks * problem.sums * (tiling.k_slices - 1)
    )
    clocks += (rounds + -(-rest // sharers)) * tile_end
    fixed_us = rates.launch_us + rates.routing_us * problem.depends_on_data
    fixed_us += (rates.block_us + rates.table_us * tiling.pair_table) * together
    if rest and (sharers > rest or rest % sharers):
        slot, tagged = partials_bytes(problem.sums, tiling), tags_every_packet(problem.sums, tiling)
        crosses = sharers % rest > 0  # the ends of tiles, so that a tile has more pieces and nearly every block sends
        pieces, senders = (math.ceil(sharers / rest) + 0.5, sharers) if crosses else (sharers / rest, sharers - rest)
        clocks += pieces * slot * (rates.tagged_cost if tagged else 1) / rates.partial_bytes_per_clock
        clocks += senders * slot / rates.partial_bytes_per_clock_in_all
        fixed_us += (rates.tagged_us if tagged else rates.sharing_us) + rates.piece_us * pieces
    causes["launch"] = fixed_us * target.clocks_per_us
    return Estimate(fixed_us + clocks / target.clocks_per_us, max(causes, key=causes.__getitem__))


def _norm(costs: list[float], order: float) -> float:
    return sum(cost**order for cost in costs) ** (1 / order)


def _reuse(problem: Problem, tiling: Tiling) -> float:
    """How many tiles of rows read the same weights at about the same time."""
    side_by_side = max(
        rasterization_group(tiling, problem.deals_runs), tiling.ctas / -(-problem.columns // tiling.block_n)
    )
    return min(m_tiles_of(problem.rows, problem.spread, tiling.block_m), side_by_side)


def _step_costs(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, active: int, rates: Rates
) -> dict[str, float]:
    """The clocks that each resource needs while `active` blocks each take one step."""
    together, blobs = -(-active // target.sm_count), tiling.block_n // PACKED_ROWS
    line_bytes, products = K_TILE * instruction.bits // 8, problem.sums * K_TILE / instruction.k
    weight_bytes, row_bytes = blobs * problem.packed_tile_bytes, min(tiling.block_m, problem.rows) * line_bytes
    per_product = PACKED_ROWS * tiling.block_m * instruction.k / instruction.macs_per_clock
    issued = problem.decode_steps + rates.table_cost * problem.table_steps * (not tiling.pair_table)
    issued += rates.promote_cost * problem.promote_steps * problem.sums * tiling.block_m / 2
    if instruction.family == "mma":
        issued += rates.mma_issue * products * tiling.block_m / 8
    else:
        per_product = max(per_product, rates.shortest_wgmma)
        issued += rates.wgmma_issue * products
    multiply, per_warp = rates.tensor_slowdown * per_product * products, issued * tiling.mma_tiles + rates.step_overhead
    runs_on = instruction.family != "mma" and not problem.promote_steps and tiling.k_slices == 1
    waiting = (rates.running_share if runs_on else rates.pause_share) * tiling.mma_tiles * multiply
    # A register of row scales takes a warp as long to read as 128 bytes would.
    rows_read = problem.sums * tiling.block_m * (line_bytes + 128 * problem.row_scales)
    look_ups = tiling.pair_table * problem.sums * PACKED_ROWS * K_TILE * 2
    shared_bytes = 2 * weight_bytes + row_bytes + blobs * (rows_read + look_ups)
    dram = target.dram_bytes_per_us * rates.dram_efficiency / target.clocks_per_us
    dram /= 1 + rates.idle_share * max(1 - active / target.sm_count, 0)
    from_dram = rates.reread_share + (1 - rates.reread_share) / _reuse(problem, tiling)
    return {
        "DRAM": active * weight_bytes * from_dram / dram,
        "L2": (weight_bytes + row_bytes)
        * max(together / rates.l2_bytes_per_clock, active / rates.l2_bytes_per_clock_in_all),
        "tensor cores": together * blobs * multiply,
        "decode instructions": together * tiling.warpgroups * per_warp * rates.issue_cost,
        "shared memory": together * shared_bytes / rates.shared_bytes_per_clock,
        "too few warps": (per_warp * rates.warp_latency + rates.step_latency + waiting) / tiling.k_slices,
        # A running wgmma lets go of a stage only partway through the next.
        "too few stages": rates.memory_latency / (tiling.stages - (1.6 if runs_on else tiling.k_slices)),
    }
