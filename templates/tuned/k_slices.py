"""Adding up the sums of a block's teams, through shared memory and in a fixed order. The first team gets the totals."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, op
from garrison_dsl.ir.lowered import Register, real
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.shared import merged_at_once


def merge_teams(context: Context, totals: str) -> None:
    body, tiling = context.body, context.tiling
    if tiling.k_slices == 1:
        return
    packets, is_first = merged_at_once(len(context.plan.gemms), tiling) // 4, op("==", context.team, 0)

    def address(team: Expr, packet: Expr) -> Expr:
        line = (team - 1) * packets + packet
        return context.base + context.shared.merged + (line * tiling.slice_threads + context.thread) * 16

    with body.loop("part", context.accumulators // 4 // packets, "unroll") as part:
        with body.when(op("!=", context.team, 0)), body.loop("packet", packets, "unroll") as packet:
            sums = body.address(totals, (part * packets + packet) * 4, "r")
            body.do("write_shared_sums", address(context.team, packet), sums)
        body.do("sync_consumers", tiling.consumers)
        with (
            body.when(is_first),
            body.loop("other", tiling.k_slices - 1, "unroll") as other,
            body.loop("packet", packets, "unroll") as packet,
        ):
            words = body.array("merged", 4, "uint32")
            body.do("read_shared", body.address(words, access="w"), address(other + 1, packet), 16)
            for index in range(4):
                value = body.text(real("as_float", Register(f"{words}[{index}]", "uint32")))
                body.line(f"{body.at(totals, (part * packets + packet) * 4 + index)} += {value}")
        body.do("sync_consumers", tiling.consumers)
