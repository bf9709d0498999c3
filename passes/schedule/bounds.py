"""The least time that a tuned kernel could take, and the resource that sets it. No measurement should beat it."""

from __future__ import annotations

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.passes.schedule.problem import problem_of
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS
from garrison_dsl.plan.results import Packed
from garrison_dsl.plan.tiling import Estimate, Tiling

HEADROOM = 1.17  # of a target's peak clock and bandwidth over the sustained ones in its row
LAUNCH_US = 0.7
SHARED_BYTES_PER_CLOCK = 128


def lower_bound(plan: Packed, tiling: Tiling | None = None) -> Estimate:
    """For any tiling; for one whose launch is left open, with `blocks` at 0; or for one whole schedule.

    Weights are taken to come from DRAM, as they do in a model.
    """
    assert plan.tensor_cores
    target, problem = plan.request.target, problem_of(plan, plan.tensor_cores, least=True)
    offered = [each for each in plan.tensor_cores.instructions if tiling is None or each.family == tiling.family]
    instruction: Instruction = max(offered, key=lambda each: each.macs_per_clock)
    block_m, block_n = (tiling.block_m, tiling.block_n) if tiling else (problem.rows, PACKED_ROWS)
    blobs, tile = block_n // PACKED_ROWS, Tiling(block_m, block_n, K_TILE, 128)
    steps, row_bytes = problem.tiles(tile) * problem.k_tiles, block_m * K_TILE * instruction.bits // 8
    per_step = {
        "tensor cores": problem.products * block_n * block_m * K_TILE / instruction.macs_per_clock,
        # A multiprocessor issues for four warps a clock, and four warps decode a blob. Half is left to the compiler.
        "decode instructions": blobs * problem.decode_instructions / 2,
        "shared memory": (blobs * problem.packed_tile_bytes + row_bytes) / SHARED_BYTES_PER_CLOCK,
    }
    step_us = {name: clocks / (target.clocks_per_us * HEADROOM) for name, clocks in per_step.items()}
    times = {name: each * steps / target.sm_count for name, each in step_us.items()}
    weight_bytes = problem.matrices * -(-problem.columns // PACKED_ROWS) * problem.k_tiles * problem.packed_tile_bytes
    times["DRAM"] = weight_bytes / (target.dram_bytes_per_us * HEADROOM)
    if tiling and tiling.ctas:
        busy = min(target.sm_count, tiling.ctas, problem.tiles(tile) * tiling.split_k)
        times["too few CTAs"] = max(step_us.values()) * steps / busy
    times["launch"] = LAUNCH_US
    limit = max(times, key=times.__getitem__)
    return Estimate(times[limit] + LAUNCH_US * (limit != "launch"), limit)
