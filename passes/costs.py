"""For `schedule`: how long a tiling of the tuned kernel should take, and which resource sets that time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.packing import BLOB_DEPTH, BLOB_ROWS
from garrison_dsl.ir.tiling import Estimate, Tiling
from garrison_dsl.templates.tuned.reduction import slot_bytes, tags_every_packet


@dataclass(frozen=True)
class Problem:
    """The sizes that time depends on. Rows are spread evenly over the matrices that get any."""

    matrices: int
    rows: int  # of each matrix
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
        return self.matrices * -(-self.rows // tiling.block_m) * -(-self.columns // tiling.block_n)


@dataclass(frozen=True)
class Rates:
    """Fitted to an H100, but those of the pair table and of sharing a tile are estimates.

    Times are in clocks unless they are named otherwise.
    """

    launch_us: float = 1.34
    dram_efficiency: float = 0.99
    l2_bytes_per_clock: float = 50.8
    memory_latency: float = 987
    issue_cost: float = 1.82  # of a decode instruction
    table_cost: float = 1.4  # of a permute, against other decode instructions
    table_us: float = 0.1  # to fill a table of pairs
    step_overhead: float = 24.1  # instructions
    shortest_wgmma: float = 14.6
    warp_latency: float = 1.6  # of an instruction, when no other warp hides it
    step_latency: float = 111
    overlap: float = 4.4  # resources combine as a norm of this order
    sharing_us: float = 1.5
    tagged_us: float = 0.8
    partial_bytes_per_clock: float = 45.2
    store_clocks: float = 0.0567  # for each output
    mma_issue: float = 1.51  # instructions, with its share of the loads
    wgmma_issue: float = 3.46
    tensor_slowdown: float = 1.1
    piece_us: float = 0.0469  # for each block that shares a tile
    straddle_us: float = 0.4  # where a block's share crosses from one tile into the next
    block_us: float = 0.0504  # for each block that a multiprocessor starts
    l2_bytes_per_clock_in_all: float = 6500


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
        clocks += steps * sum(cost**rates.overlap for cost in costs.values()) ** (1 / rates.overlap)
        causes = {name: causes.get(name, 0) + steps * cost for name, cost in costs.items()}
    outputs = tiling.block_m * tiling.block_n
    clocks += (rounds + -(-rest // sharers)) * outputs * rates.store_clocks
    fixed_us = rates.launch_us + (rates.block_us + rates.table_us * tiling.pair_table) * -(-blocks // target.processors)
    if rest and (sharers > rest or rest % sharers):
        pieces = sharers / rest if sharers % rest == 0 else math.ceil(sharers / rest) + 0.5
        clocks += pieces * slot_bytes(problem.sums, tiling) / rates.partial_bytes_per_clock
        fixed_us += rates.tagged_us if tags_every_packet(problem.sums, tiling) else rates.sharing_us
        fixed_us += rates.piece_us * pieces + rates.straddle_us * bool(sharers % rest)
    causes["launch"] = fixed_us * target.clocks_per_us
    return Estimate(fixed_us + clocks / target.clocks_per_us, max(causes, key=causes.__getitem__))


def _step_costs(
    problem: Problem, tiling: Tiling, instruction: Instruction, target: Target, active: int, rates: Rates
) -> dict[str, float]:
    """The clocks that each resource needs while `active` blocks each take one step."""
    together, blobs = -(-active // target.processors), tiling.block_n // BLOB_ROWS
    weight_bytes = blobs * problem.blob_bytes
    row_bytes = min(tiling.block_m, problem.rows) * BLOB_DEPTH * instruction.bits // 8
    reuse = min(-(-problem.rows // tiling.block_m), 8)
    per_instruction = BLOB_ROWS * tiling.block_m * instruction.k / instruction.macs_per_clock
    issued = problem.decode_steps + rates.table_cost * problem.table_steps * (not tiling.pair_table)
    issued += problem.promote_steps * problem.sums * tiling.block_m / 2
    if instruction.family != "mma":
        per_instruction = max(per_instruction, rates.shortest_wgmma)
        issued += rates.wgmma_issue * problem.sums * BLOB_DEPTH / instruction.k
    else:
        issued += rates.mma_issue * problem.sums * BLOB_DEPTH / instruction.k * tiling.block_m / 8
    multiply = rates.tensor_slowdown * per_instruction * problem.sums * BLOB_DEPTH / instruction.k
    per_warp = issued * tiling.reps + rates.step_overhead
    dram = target.dram_bytes_per_us * rates.dram_efficiency / target.clocks_per_us
    return {
        "DRAM": active * weight_bytes / reuse / dram,
        "L2": (weight_bytes + row_bytes)
        * max(together / rates.l2_bytes_per_clock, active / rates.l2_bytes_per_clock_in_all),
        "tensor cores": together * blobs * multiply,
        "decode instructions": together * tiling.groups * per_warp * rates.issue_cost,
        "too few warps": (per_warp * rates.warp_latency + rates.step_latency) / tiling.teams,
        "too few stages": rates.memory_latency / (tiling.stages - 1),
    }
