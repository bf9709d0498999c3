"""Puts the parts of the tuned kernel together."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from garrison_dsl.ir.expr import Int, op
from garrison_dsl.ir.lowered import Var
from garrison_dsl.plan.results import Elementwise, Scheduled, TensorCores
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.encoding import Encoding
from garrison_dsl.templates.instruction import instruction_source
from garrison_dsl.templates.tuned import tensor_memory
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.epilogue import Epilogue
from garrison_dsl.templates.tuned.k_slices import merge_teams
from garrison_dsl.templates.tuned.multiply import WarpLoop, releasing_lanes
from garrison_dsl.templates.tuned.producer import arrivals, declare_tensor_map, threads_copy, write_producer
from garrison_dsl.templates.tuned.promoting_loop import PromotingLoop
from garrison_dsl.templates.tuned.promotion import parts_of
from garrison_dsl.templates.tuned.reduction import Reduction
from garrison_dsl.templates.tuned.registers import consumer_registers, launch_registers, producer_registers
from garrison_dsl.templates.tuned.rows import RowMap
from garrison_dsl.templates.tuned.shared import SharedMemory
from garrison_dsl.templates.tuned.warpgroup import WarpgroupLoop
from garrison_dsl.templates.tuned.work import Work

_BOOKKEEPING_REGISTERS = 40
_LOOPS = {"mma": WarpLoop, "wgmma": WarpgroupLoop, "tcgen05": tensor_memory.TensorMemoryLoop}


def write_gemm(body: Body, plan: Scheduled, tuned: TensorCores, output: Elementwise, encoding: Encoding | None) -> None:
    tiling, target = plan.tiling, plan.request.target
    shared = SharedMemory.of(plan, tuned, tiling, encoding is not None)
    body.line(f"T.annotate_min_blocks_per_sm({tiling.ctas_per_sm})")
    body.line("thread = T.get_thread_binding()")
    arena, thread = body.array("arena", shared.total // 4, "uint32", "shared"), Var("thread", tiling.threads - 1)
    base = body.let("base", body.call("shared_address", body.address(arena), dtype="int32"), 1 << 18)
    # Taken from one lane, so that the compiler knows that the whole warp agrees on it.
    warp = body.let("warp", body.call("from_lane", thread // 32, 0, dtype="int32"), tiling.threads // 32 - 1)
    context = Context(body, plan, tuned, shared, base, warp, body.let("lane", thread % 32), thread, Int(0))
    uses_tensor_memory = tiling.family == "tcgen05"
    header = "tensor_memory" if uses_tensor_memory else "pipeline"
    parts = parts_of(plan, tuned, tiling)
    multiplier = instruction_source(context.instruction, parts.rows if parts else tiling.block_m)
    body.prelude = [f'#include "garrison/{header}.h"', multiplier]
    row_map = RowMap(context)
    if not threads_copy(tuned):
        declare_tensor_map(context, row_map)
    if uses_tensor_memory:
        tensor_memory.set_up(context)
    with body.when(op("==", thread, 32)):
        with body.loop("stage", tiling.stages, "unroll") as stage:
            body.do("barrier_init", context.full(stage), arrivals(context))
            body.do("barrier_init", context.empty(stage), tiling.slice_threads // 32 * releasing_lanes(tiling))
        if target.has_tma:
            body.do("fence_async")
    work = Work(context, row_map)
    body.do("sync_block")

    consumer_warps, registers = tiling.consumers // 32, consumer_registers(target, tuned, tiling)
    has_setmaxnreg = registers > launch_registers(target, tiling)
    with body.when(op(">=", warp, consumer_warps)):
        body.comment("Producers.")
        if has_setmaxnreg:
            body.do("release_registers", producer_registers(tuned))
        write_producer(context, work, warp - consumer_warps)
    with body.block("else"):
        body.comment("Consumers.")
        if has_setmaxnreg:
            body.do("claim_registers", registers)
        _write_consumer(_in_team(context), work, output, encoding)


def _in_team(context: Context) -> Context:
    body, tiling = context.body, context.tiling
    warp, thread = Var(str(context.warp), tiling.consumers // 32 - 1), Var("thread", tiling.consumers - 1)
    return replace(
        context,
        warp=body.let("team_warp", warp % (4 * tiling.warpgroups)),
        thread=body.let("team_thread", thread % tiling.slice_threads),
        team=body.let("team", warp // (4 * tiling.warpgroups)),
    )


def _write_consumer(context: Context, work: Work, output: Elementwise, encoding: Encoding | None) -> None:
    body, parts = context.body, parts_of(context.plan, context.tensor_cores, context.tiling)
    loop = PromotingLoop(context, parts) if parts else _LOOPS[context.instruction.family](context)
    registers = consumer_registers(context.plan.request.target, context.tensor_cores, context.tiling)
    spare_registers = registers - context.accumulators - _BOOKKEEPING_REGISTERS
    reduction = Reduction(context, loop.totals, spare_registers)
    with work.pieces() as piece:
        prepare_epilogue = partial(Epilogue, context, work.row_map, piece, loop.totals)
        # What the columns read is cold. Where registers allow, it is fetched while the first stage is.
        cramped = context.tensor_cores.promotion or context.tiling.family == "mma"
        early = prepare_epilogue() if context.accumulators <= (32 if cramped else 64) else None
        loop.write(piece)
        merge_teams(context, loop.totals)
        with body.when(op("==", context.team, 0)), body.when(reduction.write(work, piece)):
            epilogue = early or prepare_epilogue()
            if encoding:
                epilogue.encode(encoding)
            else:
                epilogue.store(output, spare_registers)
    loop.finish()
