"""Adding up a tile that several blocks share, in float32 and in a fixed order.

The block that has the tile's last steps owns it. Each of the others writes its sums to its own slot of scratch memory,
and tags them. The owner waits for the tags, adds the sums and wipes the tags, so the memory never needs clearing. It
waits only for blocks of lower numbers, which start no later than it does and which send before they wait.
"""

from __future__ import annotations

import math

from garrison_dsl.ir.expr import Expr, Int, op
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.tuned.context import Context
from garrison_dsl.templates.tuned.work import Piece, Work

PARTIALS = "$partials"
_PACKET_BYTES, _WARP_TAGS = 16, 32


def tags_every_packet(sums: int, tiling: Tiling) -> bool:
    """That doubles the traffic but saves a trip to L2, which suits a small tile. Otherwise a warp has one tag."""
    return sums * tiling.block_m * tiling.block_n <= 4096


def slot_bytes(sums: int, tiling: Tiling) -> int:
    tile = sums * tiling.block_m * tiling.block_n * 4
    return 2 * tile if tags_every_packet(sums, tiling) else tile + _WARP_TAGS * _PACKET_BYTES


class Reduction:
    def __init__(self, context: Context, totals: str, spare_registers: int) -> None:
        self.context, self.body, self.totals = context, context.body, totals
        self.tagged = tags_every_packet(len(context.plan.gemms), context.tiling)
        self.width = 2 if self.tagged else 4  # sums in a packet
        self.packets = context.accumulators // self.width  # of one thread
        self.in_flight = max(min(spare_registers // 32 * 8, 24), 4 if self.tagged else 8)

    def write(self, work: Work, piece: Piece) -> Expr:
        """Whether this block now holds the tile's whole sums."""
        body, steps = self.body, self.context.steps
        owns = body.let("owns", op("==", piece.first_step + piece.steps, steps))
        with body.when(op("==", owns, 0)):
            self._send(work.block)
        with body.when(owns * op(">", piece.first_step, 0)):
            first = work.first_sharer(piece)
            self._gather(first, body.let("senders", work.block - first, 1 << 16, 1))
            body.do("sync_warp")
        return owns

    def _send(self, block: Expr) -> None:
        body, start = self.body, self._start(block)
        with body.loop("packet", self.packets, "unroll") as packet:
            sums = body.address(self.totals, packet * self.width, "r")
            body.do("send_tagged" if self.tagged else "write_partial", *self._packet(start, packet), sums)
        if not self.tagged:
            body.do("tag_warp", self._memory, self._warp_tag(block))

    def _gather(self, first: Expr, count: Expr) -> None:
        """The wait is mostly latency, so several senders' packets are read at once."""
        body, batch = self.body, math.gcd(self.packets, 1 << self.in_flight.bit_length() - 1)
        together = min(self.in_flight // batch, 4)
        if not self.tagged:
            body.do("await_warps", self._memory, self._warp_tag(first), self._slot(Int(1)), count)
        with body.loop("round", op("cdiv", count, together)) as round_:
            starts = [self._start(first + op("min", round_ * together + each, count - 1)) for each in range(together)]
            with body.loop("part", self.packets // batch, "unroll") as part:
                loaded = self._read(starts, part * batch, batch)
                for each, start in enumerate(starts):
                    wanted = op("<", round_ * together + each, count) if each else Int(1)
                    with body.when(wanted), body.loop("packet", batch, "unroll") as packet:
                        for j in range(self.width):
                            total = body.at(self.totals, (part * batch + packet) * self.width + j)
                            body.line(f"{total} += {body.at(loaded, (packet + each * batch) * self.width + j)}")
                        if self.tagged:
                            body.do("wipe_tag", *self._packet(start, part * batch + packet))

    def _read(self, starts: list[Expr], first: Expr, count: int) -> str:
        body = self.body
        loaded = body.array("loaded", len(starts) * count * self.width, "float32")

        def place(each: int, packet: Expr) -> tuple[str, str, Expr, Expr]:
            to = body.address(loaded, (packet + each * count) * self.width, "w")
            return to, *self._packet(starts[each], first + packet)

        if not self.tagged:
            for each in range(len(starts)):
                with body.loop("packet", count, "unroll") as packet:
                    body.do("read_partial", *place(each, packet))
            return loaded
        missing = body.variable("missing", 1)
        with body.block(f"while {missing} != 0"):
            body.assign(missing, 0)
            for each in range(len(starts)):
                with body.loop("packet", count, "unroll") as packet:
                    body.line(f"{missing} |= {body.call('lacks_tag', *place(each, packet), dtype='int32')}")
            body.line(f"{missing} = {body.call('count_lanes', missing, dtype='int32')}")  # so all lanes leave together
        return loaded

    @property
    def _memory(self) -> str:
        return self.body.pointer(PARTIALS, written=True)

    def _slot(self, block: Expr) -> Expr:
        return block * (slot_bytes(len(self.context.plan.gemms), self.context.tiling) // _PACKET_BYTES)

    def _start(self, block: Expr) -> Expr:
        return self.body.let("index", self._slot(block) + self.context.thread)

    def _packet(self, start: Expr, number: Expr) -> tuple[str, Expr, Expr]:
        return self._memory, start, number * self.context.tiling.slice_threads

    def _warp_tag(self, block: Expr) -> Expr:
        return self.body.let(
            "tag", self._slot(block) + self.packets * self.context.tiling.slice_threads + self.context.warp
        )
