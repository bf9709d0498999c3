"""For `schedule`: how long a tiling of the tuned kernel should take, and which resource sets that time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.packing import BLOB_DEPTH, BLOB_ROWS
from garrison_dsl.ir.tiling import Estimate, Tiling
from garrison_dsl.templates.tuned.reduction import slot_bytes, tags_every_packet


@dataclass(frozen=True)
class Problem:
    """The sizes that time depends on. Only matrices that get any rows count."""

    matrices: int
    rows: int  # of each matrix, on average
    spread: float  # their standard deviation
    columns: int
    steps: int
    sums: int
    blob_bytes: int  # of all sums together
    decode_steps: float  # instructions for a thread's part of one blob of each sum
    table_steps: int  # how many more it takes without a table of pairs
    promote_steps: float  # instructions for each accumulator in a step
    row_scales: int  # of each row in a step
    deals_runs: bool  # every tile is in the shared part of the work
    depends_on_data: bool

    def tiles(self, tiling: Tiling) -> int:
        row_tiles = _row_tiles(self.rows, self.spread, tiling.block_m)
        return round(self.matrices * row_tiles) * -(-self.columns // tiling.block_n)


@lru_cache(maxsize=1024)
def _row_tiles(rows: int, spread: float, block_m: int) -> float:
    """Of a matrix, on average."""
    if not spread:
        return -(-rows // block_m)
    certain, counts = max(int(rows - 4 * spread) // block_m, 0) + 1, NormalDist(rows, spread)
    ends = range(certain * block_m, int(rows + 4 * spread), block_m)
    return certain + sum(1 - counts.cdf(end + 0.5) for end in ends)


@dataclass(frozen=True)
class Rates:
    """Fitted together to times on an H100, so none is a measurement by itself. Times are in clocks, or as named."""

    launch_us: float = 1.98
    block_us: float = 0.035  # for each block that a multiprocessor starts
    table_us: float = 0.311  # to fill a table of pairs
    routing_us: float = 1.76  # to find each matrix's rows
    overlap: float = 2.8  # the chip's resources combine as a norm of this order
    dram_overlap: float = 6.16  # and with DRAM, which the ring hides better, as one of this order
    # Memory
    reread_share: float = 0.184  # what it costs DRAM if several tiles of rows want the same weights
    dram_efficiency: float = 1.03
    queue_share: float = 0.0126  # of the time to fill the ring, which is lost
    memory_latency: float = 562
    l2_bytes_per_clock: float = 125
    l2_bytes_per_clock_in_all: float = 10400
    shared_bytes_per_clock: float = 183
    # Instructions
    issue_cost: float = 1.37  # of a decode instruction
    table_cost: float = 1.56  # of a permute, against other decode instructions
    promote_cost: float = 2.05  # of a float32 instruction, likewise
    step_overhead: float = 40  # instructions
    mma_issue: float = 2.87  # instructions, with its share of the loads
    wgmma_issue: float = 9.26
    shortest_wgmma: float = 16
    tensor_slowdown: float = 0.989
    # The way of one warp through a step, when no other hides it
    warp_latency: float = 1.5  # of an instruction
    step_latency: float = 69
    pause_share: float = 0.534  # of a step's multiplies, where the warp waits for them
    running_share: float = 0.181  # the same, where it decodes meanwhile
    # The end of a tile
    tile_clocks: float = 631
    store_clocks: float = 0.0241  # for each output
    merge_clocks: float = 0.0644  # for each sum of each team but the first
    sharing_us: float = 0.392
    tagged_us: float = 0.461
    partial_bytes_per_clock: float = 31.2
    piece_us: float = 0.0744  # for each block that shares a tile
    straddle_us: float = 0.072  # where a block's share crosses from one tile into the next


RATES = Rates()


def estimate(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, rates: Rates = RATES
) -> Estimate:
    tiles, blocks = problem.tiles(tiling), tiling.blocks
    rounds, rest = (0, tiles) if problem.deals_runs and tiling.split_k > 1 else divmod(tiles, blocks)
    sharers = max(min(blocks, rest * tiling.split_k), 1)
    share = -(-rest * problem.steps // sharers)
    clocks, causes = 0.0, {}
    for steps, active in ((rounds * problem.steps, blocks), (share, sharers)):
        costs = _step_costs(problem, tiling, instruction, target, active, rates)
        on_chip = _norm([cost for name, cost in costs.items() if name != "DRAM"], rates.overlap)
        clocks += steps * _norm([costs["DRAM"], on_chip], rates.dram_overlap)
        clocks += rates.queue_share * min(steps, tiling.stages) * costs["DRAM"]
        causes = {name: causes.get(name, 0) + steps * cost for name, cost in costs.items()}
    outputs, together = tiling.block_m * tiling.block_n, -(-min(blocks, tiles * tiling.split_k) // target.processors)
    tile_end = rates.tile_clocks + outputs * (
        rates.store_clocks + rates.merge_clocks * problem.sums * (tiling.teams - 1)
    )
    clocks += (rounds + -(-rest // sharers)) * tile_end
    fixed_us = rates.launch_us + rates.routing_us * problem.depends_on_data
    fixed_us += (rates.block_us + rates.table_us * tiling.pair_table) * together
    if rest and (sharers > rest or rest % sharers):
        pieces = sharers / rest if sharers % rest == 0 else math.ceil(sharers / rest) + 0.5
        clocks += pieces * slot_bytes(problem.sums, tiling) / rates.partial_bytes_per_clock
        fixed_us += rates.tagged_us if tags_every_packet(problem.sums, tiling) else rates.sharing_us
        fixed_us += rates.piece_us * pieces + rates.straddle_us * bool(sharers % rest)
    causes["launch"] = fixed_us * target.clocks_per_us
    return Estimate(fixed_us + clocks / target.clocks_per_us, max(causes, key=causes.__getitem__))


def _norm(costs: list[float], order: float) -> float:
    return sum(cost**order for cost in costs) ** (1 / order)


def _step_costs(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, active: int, rates: Rates
) -> dict[str, float]:
    """The clocks that each resource needs while `active` blocks each take one step."""
    together, blobs = -(-active // target.processors), tiling.block_n // BLOB_ROWS
    line_bytes, products = BLOB_DEPTH * instruction.bits // 8, problem.sums * BLOB_DEPTH / instruction.k
    weight_bytes, row_bytes = blobs * problem.blob_bytes, min(tiling.block_m, problem.rows) * line_bytes
    reuse = min(-(-problem.rows // tiling.block_m), 8)
    per_product = BLOB_ROWS * tiling.block_m * instruction.k / instruction.macs_per_clock
    issued = problem.decode_steps + rates.table_cost * problem.table_steps * (not tiling.pair_table)
    issued += rates.promote_cost * problem.promote_steps * problem.sums * tiling.block_m / 2
    if instruction.family == "mma":
        issued += rates.mma_issue * products * tiling.block_m / 8
    else:
        per_product = max(per_product, rates.shortest_wgmma)
        issued += rates.wgmma_issue * products
    multiply, per_warp = rates.tensor_slowdown * per_product * products, issued * tiling.reps + rates.step_overhead
    runs_on = instruction.family != "mma" and not problem.promote_steps and tiling.teams == 1
    waiting = (rates.running_share if runs_on else rates.pause_share) * tiling.reps * multiply
    # A register of row scales takes a warp as long to read as 128 bytes would.
    rows_read = problem.sums * tiling.block_m * (line_bytes + 128 * problem.row_scales)
    look_ups = tiling.pair_table * problem.sums * BLOB_ROWS * BLOB_DEPTH * 2
    shared_bytes = 2 * weight_bytes + row_bytes + blobs * (rows_read + look_ups)
    dram = target.dram_bytes_per_us * rates.dram_efficiency / target.clocks_per_us
    return {
        "DRAM": active * weight_bytes / reuse * (1 + rates.reread_share * (reuse > 1)) / dram,
        "L2": (weight_bytes + row_bytes)
        * max(together / rates.l2_bytes_per_clock, active / rates.l2_bytes_per_clock_in_all),
        "tensor cores": together * blobs * multiply,
        "decode instructions": together * tiling.groups * per_warp * rates.issue_cost,
        "shared memory": together * shared_bytes / rates.shared_bytes_per_clock,
        "too few warps": (per_warp * rates.warp_latency + rates.step_latency + waiting) / tiling.teams,
        # A running wgmma lets go of a stage only partway through the next.
        "too few stages": rates.memory_latency / (tiling.stages - (1.6 if runs_on else tiling.teams)),
    }
