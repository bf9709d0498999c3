"""Adding up accumulators that were split along K, in float32 and in a fixed order, so every run gives the same bits.

In stream-K, the CTA that has an output tile's last K tile does the fix-up. Each of its peers writes its partial
accumulators to its own part of the workspace, and tags them. The owner waits for the tags, adds the values and wipes
the tags, so the workspace never needs clearing. It waits only for CTAs of lower numbers, which start no later than it
does and which send before they wait.
"""

from __future__ import annotations

import math
from typing import Any

from garrison_dsl.plan import work
from garrison_dsl.templates.compat import Buffer, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.scheduler import TileScheduler, WorkUnit
from garrison_dsl.templates.declarations import Index, divide, let, local


def _packet(cta: Cta, number: Index, width: int = 4) -> list[Index]:
    """The accumulators that travel as one vector. Their order here decides the register bank that ptxas gives each.

    Promoted ones trade places with their neighbours, so that none shares a bank with the partial sum that it gains.
    """
    return [number * width + (place ^ bool(cta.stage.promotion)) for place in range(width)]


@T.macro
def add_k_slices(cta: Cta, acc: Buffer) -> None:
    """Sliced-K: the other slices hand their accumulators to the first one, through shared memory."""
    if cta.tiling.k_slices > 1:
        slice_sums = cta.smem["slice_sums"]
        packets = int(slice_sums.shape[1])
        for part in T.unroll(cta.stage.accumulators // 4 // packets):
            if cta.k_slice != 0:
                for packet in T.unroll(packets):
                    sums = [acc[i] for i in _packet(cta, part * packets + packet)]
                    ptx.st_shared_v4(slice_sums[cta.k_slice - 1, packet, cta.tid, 0], *sums)
            ptx.bar_sync(ptx.ALL_CONSUMERS, cta.tiling.consumers)
            if cta.k_slice == 0:
                for other in T.unroll(cta.tiling.k_slices - 1):
                    for packet in T.unroll(packets):
                        received = local("received", (4,), "float32")
                        ptx.ld_shared(received[0], slice_sums[other, packet, cta.tid, 0], 16)
                        for place, i in list(enumerate(_packet(cta, part * packets + packet))):
                            acc[i] += received[place]
            ptx.bar_sync(ptx.ALL_CONSUMERS, cta.tiling.consumers)


class StreamKFixup:
    def __init__(self, cta: Cta, scheduler: TileScheduler, acc: Buffer) -> None:
        self.cta, self.scheduler, self.acc = cta, scheduler, acc
        products, self.threads = len(cta.stage.products), cta.tiling.slice_threads
        self.workspace, self.tagged = cta.scope.tensor(work.PARTIALS), work.tags_every_packet(products, cta.tiling)
        self.per_cta = work.partials_bytes(products, cta.tiling) // work.PACKET_BYTES
        self.width = 2 if self.tagged else 4  # accumulators in a packet
        self.packets = cta.stage.accumulators // self.width  # of one thread
        # The wait is mostly latency, so as many packets as the registers allow are read at once, from up to four peers.
        in_flight = max(min(cta.spare_registers // 32 * 8, 24), 4 if self.tagged else 8)
        self.batch = math.gcd(self.packets, 1 << in_flight.bit_length() - 1)
        self.peers_at_once = min(in_flight // self.batch, 4)

    @T.inline
    def exchange(self, unit: WorkUnit) -> Any:
        """Returns whether this CTA now holds the output tile's whole sums."""
        if self.cta.stage.products[0].span is not None:
            return True
        owns = unit.first_k_tile + unit.k_tiles == self.scheduler.k_tiles
        if not owns:
            self._send()
        if owns and unit.first_k_tile > 0:
            first_peer = self.scheduler.first_peer(unit)
            self._gather(first_peer, self.scheduler.block - first_peer)
            ptx.bar_warp_sync()
        return owns

    @T.inline
    def _send(self) -> None:
        start = self._first_packet(self.scheduler.block)
        for packet in T.unroll(self.packets):
            store = ptx.st_relaxed_tagged if self.tagged else ptx.st_global_cg_v4
            sent = local("sent", (self.width,), "float32")
            for place, i in list(enumerate(self._packet(packet))):
                sent[place] = self.acc[i]
            store(self.workspace, start, packet * self.threads, sent[0])
        if not self.tagged:
            ptx.release_warp_tag(self.workspace, self._warp_tag(self.scheduler.block))

    @T.inline
    def _gather(self, first_peer: Index, peers: Index) -> None:
        at_once = tuple(range(self.peers_at_once))
        if not self.tagged:
            ptx.acquire_warp_tags(
                self.workspace, self._warp_tag(first_peer), self.per_cta * self.scheduler.cluster, peers
            )
        # Each batch has a loop of its own. In one loop, ptxas would start all the batches' loads at once, and spill.
        for part in T.unroll(self.packets // self.batch):
            for trip in T.serial(divide(peers + (len(at_once) - 1), len(at_once))):
                done = trip * len(at_once)
                starts = [let("start", self._first_packet(first_peer + T.min(done + i, peers - 1))) for i in at_once]
                received = self._receive(starts, part * self.batch)
                for each in at_once:
                    if each == 0 or done + each < peers:
                        for packet in T.unroll(self.batch):
                            for place, i in list(enumerate(self._packet(part * self.batch + packet))):
                                self.acc[i] += received[each, packet, place]
                            if self.tagged:
                                ptx.st_relaxed_no_tag(
                                    self.workspace, starts[each], (part * self.batch + packet) * self.threads
                                )

    @T.inline
    def _receive(self, starts: list[Index], first: Index) -> Buffer:
        received = local("received", (len(starts), self.batch, self.width), "float32")
        if self.tagged:
            missing = T.alloc_var("int32", init=1)
            while missing != 0:
                missing = 0
                for each, start in list(enumerate(starts)):
                    for packet in T.unroll(self.batch):
                        offset = (first + packet) * self.threads
                        missing |= ptx.ld_relaxed_untagged(received[each, packet, 0], self.workspace, start, offset)
                missing = ptx.vote_popc(missing)  # so that all lanes leave together
        else:
            for each, start in list(enumerate(starts)):
                for packet in T.unroll(self.batch):
                    ptx.ld_global_cg_v4(
                        received[each, packet, 0], self.workspace, start, (first + packet) * self.threads
                    )
        return received

    def _packet(self, number: Index) -> list[Index]:
        return _packet(self.cta, number, self.width)

    def _first_packet(self, block: Index) -> Index:
        return self._workspace_of(block) + self.cta.tid

    def _workspace_of(self, block: Index) -> Index:
        """In a cluster, a CTA's peers are those of the same rank."""
        return (block * self.scheduler.cluster + self.cta.rank) * self.per_cta

    def _warp_tag(self, block: Index) -> Index:
        return self._workspace_of(block) + self.packets * self.threads + self.cta.warp
