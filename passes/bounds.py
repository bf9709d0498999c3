"""The least time that a tuned kernel could take, and the resource that sets it. No measurement should beat it."""

from __future__ import annotations

from garrison_dsl.hardware.instructions import Instruction
from garrison_dsl.ir.packing import BLOB_DEPTH, BLOB_ROWS
from garrison_dsl.ir.plan import Packed
from garrison_dsl.ir.tiling import Estimate, Tiling
from garrison_dsl.passes.schedule import problem_of

HEADROOM = 1.17  # of a target's peak clock and bandwidth over the sustained ones in its row
LAUNCH_US = 0.7
SHARED_BYTES_PER_CLOCK = 128


def lower_bound(plan: Packed, tiling: Tiling | None = None) -> Estimate:
    """For any tiling; for one whose launch is left open, with `blocks` at 0; or for one whole schedule.

    Weights are taken to come from DRAM, as they do in a model.
    """
    assert plan.tuned
    target, problem = plan.request.target, problem_of(plan, plan.tuned, least=True)
    offered = [each for each in plan.tuned.instructions if tiling is None or each.family == tiling.family]
    instruction: Instruction = max(offered, key=lambda each: each.macs_per_clock)
    block_m, block_n = (tiling.block_m, tiling.block_n) if tiling else (problem.rows, BLOB_ROWS)
    blobs, tile = block_n // BLOB_ROWS, Tiling(block_m, block_n, BLOB_DEPTH, 128)
    steps, row_bytes = problem.tiles(tile) * problem.steps, block_m * BLOB_DEPTH * instruction.bits // 8
    per_step = {
        "tensor cores": problem.sums * block_n * block_m * BLOB_DEPTH / instruction.macs_per_clock,
        # A multiprocessor issues for four warps a clock, and four warps decode a blob. Half is left to the compiler.
        "decode instructions": blobs * problem.decode_steps / 2,
        "shared memory": (blobs * problem.blob_bytes + row_bytes) / SHARED_BYTES_PER_CLOCK,
    }
    step_us = {name: clocks / (target.clocks_per_us * HEADROOM) for name, clocks in per_step.items()}
    times = {name: each * steps / target.processors for name, each in step_us.items()}
    weight_bytes = problem.matrices * -(-problem.columns // BLOB_ROWS) * problem.steps * problem.blob_bytes
    times["DRAM"] = weight_bytes / (target.dram_bytes_per_us * HEADROOM)
    if tiling and tiling.blocks:
        busy = min(target.processors, tiling.blocks, problem.tiles(tile) * tiling.split_k)
        times["too few blocks"] = max(step_us.values()) * steps / busy
    times["launch"] = LAUNCH_US
    limit = max(times, key=times.__getitem__)
    return Estimate(times[limit] + LAUNCH_US * (limit != "launch"), limit)
