"""Adding up a tile that several blocks share. The last to finish adds all pieces, in float32 and in the order of K."""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, op
from garrison_dsl.ir.lowered import Pointer, Var
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.work import Piece, Work

PARTIALS, COUNTERS = "$partials", "$counters"
SLOTS_PER_BLOCK = 2  # a block's share holds at most the end of one tile and the start of another


def write_reduction(context: Context, work: Work, piece: Piece, totals: str) -> Expr:
    """Whether this block now holds the tile's whole sums."""
    body, consumers, quads = context.body, context.tiling.consumers, context.accumulators // 4
    complete = body.variable("complete", 1)
    with body.when(op("<", piece.steps, context.steps)):
        start = body.let("tile_start", (piece.tile - work.whole) * context.steps)
        first = Var(body.variable("first_owner", work.owner_of(start)), 1 << 16)
        count = Var(body.variable("owners", work.owner_of(start + context.steps - 1) - first + 1), 1 << 16, 2)
        begun_earlier = Var(body.variable("begun_earlier", op("<", work.start_of(first), start)), 1)

        def slot(number: Expr | int) -> Expr:
            return (first + number) * SLOTS_PER_BLOCK + op("where", op("==", number, 0), begun_earlier, 0)

        def index(number: Expr | int, quad: Expr) -> Expr:
            return body.let("index", slot(number) * quads * consumers + context.thread) + quad * consumers

        counter = (body.pointer(COUNTERS, written=True), slot(0), count, consumers)
        # A block that reaches the start of a tile late in its share usually finds the rest of the tile done.
        own = body.let("own", work.block - first, 1 << 16)
        kept = body.variable("kept", 0)
        with body.when(op("==", own, 0) * begun_earlier):
            body.line(f"{kept} = {body.call('others_arrived', *counter, dtype='int32')}")
        with body.block(f"if {kept} == 0"):
            with body.loop("quad", quads, "unroll") as quad:
                body.do(
                    "write_partial",
                    body.pointer(PARTIALS, written=True),
                    index(own, quad),
                    body.address(totals, quad * 4, "r"),
                )
            body.line(f"{complete} = {body.call('arrive_last', *counter, dtype='int32')}")
            body.clear(totals, context.accumulators)
        with body.block(f"if {complete} != 0"):
            # Small tiles wait on latency, so several pieces are read at once.
            together, skipped = max(1, 8 // quads), body.let("skipped", kept, 1)
            batch = min(quads, 8)
            with (
                body.loop("round", op("cdiv", count - skipped, together)) as round_,
                body.loop("part", quads // batch, "unroll") as part,
            ):
                loaded = body.array("loaded", together * batch * 4, "float32")
                with body.loop("each", together, "unroll") as each, body.loop("quad", batch, "unroll") as quad:
                    number = op("min", skipped + round_ * together + each, count - 1)
                    to = body.address(loaded, (each * batch + quad) * 4, "w")
                    body.do("read_partial", to, Pointer(PARTIALS), index(number, part * batch + quad))
                with body.loop("each", together, "unroll") as each:
                    wanted = op("<", skipped + round_ * together + each, count) if together > 1 else op("==", 0, 0)
                    with body.when(wanted), body.loop("j", batch * 4, "unroll") as j:
                        body.line(f"{body.at(totals, part * batch * 4 + j)} += {body.at(loaded, each * batch * 4 + j)}")
    return Var(complete, 1)
