"""Puts the parts of the tuned kernel together."""

from __future__ import annotations

from dataclasses import replace

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import op
from garrison_dsl.ir.lowered import Var
from garrison_dsl.ir.plan import Elementwise, Scheduled, Tuned
from garrison_dsl.ir.tiling import Tiling
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.encoding import Encoding
from garrison_dsl.templates.instruction import instruction_source
from garrison_dsl.templates.tuned import tensor_memory
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.epilogue import Epilogue
from garrison_dsl.templates.tuned.multiply import MainLoop
from garrison_dsl.templates.tuned.producer import arrivals, declare_tensor_map, threads_copy, write_producer
from garrison_dsl.templates.tuned.reduction import Reduction
from garrison_dsl.templates.tuned.rows import RowMap
from garrison_dsl.templates.tuned.shared import SharedMemory
from garrison_dsl.templates.tuned.work import Work

PRODUCER_REGISTERS = 40
_BOOKKEEPING_REGISTERS = 40


def launch_registers(target: Target, tiling: Tiling) -> int:
    """What each thread gets at the launch. Warps are dealt to four register files."""
    warps_per_file = -(-tiling.threads // 32 * tiling.resident // 4)
    return min(target.registers // 4 // 32 // warps_per_file // 8 * 8, 255)


def consumer_registers(target: Target, tiling: Tiling) -> int:
    """What a consumer has once a whole warpgroup of producers has given up what it does not need."""
    at_launch = launch_registers(target, tiling)
    if not target.moves_registers or tiling.producers < 128 or not PRODUCER_REGISTERS < at_launch < 232:
        return at_launch
    return min((at_launch + (at_launch - PRODUCER_REGISTERS) // tiling.groups) // 8 * 8, 232)


def write_gemm(body: Body, plan: Scheduled, tuned: Tuned, output: Elementwise, encoding: Encoding | None) -> None:
    tiling, target = plan.tiling, plan.request.target
    shared = SharedMemory.of(plan, tuned, tiling, encoding is not None)
    body.line(f"T.annotate_min_blocks_per_sm({tiling.resident})")
    body.line("thread = T.get_thread_binding()")
    arena, thread = body.array("arena", shared.total // 4, "uint32", "shared"), Var("thread", tiling.threads - 1)
    base = body.let("base", body.call("shared_address", body.address(arena), dtype="int32"), 1 << 18)
    # Taken from one lane, so that the compiler knows that the whole warp agrees on it.
    warp = body.let("warp", body.call("from_lane", thread // 32, 0, dtype="int32"), tiling.threads // 32 - 1)
    context = Context(body, plan, tuned, shared, base, warp, body.let("lane", thread % 32))
    uses_tensor_memory = tiling.family == "tcgen05"
    header = "tensor_memory" if uses_tensor_memory else "pipeline"
    body.prelude = [f'#include "garrison/{header}.h"', instruction_source(context.instruction, tiling.block_m)]
    if not threads_copy(tuned):
        declare_tensor_map(context, plan.row_count)
    if uses_tensor_memory:
        tensor_memory.set_up(context)
    with body.when(op("==", thread, 32)):
        with body.loop("stage", tiling.stages, "unroll") as stage:
            body.do("barrier_init", context.full(stage), arrivals(tuned))
            body.do("barrier_init", context.empty(stage), tiling.consumers // 32)
        if target.bulk_copies:
            body.do("fence_async")
    row_map = RowMap(context)
    work = Work(context, row_map)
    body.do("sync_block")

    consumer_warps, registers = tiling.consumers // 32, consumer_registers(target, tiling)
    moves_registers = registers > launch_registers(target, tiling)
    with body.when(op(">=", warp, consumer_warps)):
        body.comment("Producers.")
        if moves_registers:
            body.do("release_registers", PRODUCER_REGISTERS)
        write_producer(context, work, warp - consumer_warps)
    with body.block("else"):
        body.comment("Consumers.")
        if moves_registers:
            body.do("claim_registers", registers)
        context = replace(context, warp=Var(str(warp), consumer_warps - 1))
        loop = (tensor_memory.TensorMemoryLoop if uses_tensor_memory else MainLoop)(context)
        reduction = Reduction(context, loop.totals, registers - context.accumulators - _BOOKKEEPING_REGISTERS)
        with work.pieces() as piece:
            loop.write(piece)
            with body.when(reduction.write(work, piece)):
                epilogue = Epilogue(context, row_map, piece, loop.totals)
                if encoding:
                    epilogue.encode(encoding)
                else:
                    epilogue.store(output)
        loop.finish()
