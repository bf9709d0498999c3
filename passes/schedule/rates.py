"""The constants of the cost model, as fitted to an H100's times."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Rates:
    """`make refit` fits them together, so none is a measurement by itself. Times are in clocks, or as named."""

    launch_us: float
    cta_us: float  # for each CTA that an SM starts
    table_us: float  # to fill a table of pairs
    routing_us: float  # to find each matrix's rows
    overlap: float  # an SM's resources combine as a norm of this order
    dram_overlap: float  # and with DRAM, which the pipeline hides better, as one of this order
    # Memory
    reread_share: float  # what it costs DRAM if several M tiles want the same weights
    dram_efficiency: float
    idle_share: float  # of DRAM's time, which is added as SMs fall idle
    full_sm_bytes_per_clock: float  # from DRAM to an SM that has several CTAs
    memory_latency: float
    l2_bytes_per_clock: float
    l2_bytes_per_clock_in_all: float
    shared_bytes_per_clock: float
    # Instructions
    issue_cost: float  # of a decode instruction
    table_cost: float  # of a prmt, against other decode instructions
    promote_cost: float  # of a float32 instruction, likewise
    k_tile_overhead: float  # instructions
    mma_issue: float  # instructions
    ldmatrix_issue: float
    ldmatrix_reads: float  # how often the four warps of a warpgroup read A
    mma_slowdown: float
    wgmma_issue: float
    shortest_wgmma: float
    tensor_slowdown: float
    copy_overhead: float  # instructions for each stage that is filled by cp.async
    copy_issue: float  # and for each chunk
    copy_latency: float  # of one of those, in a producer warp
    # The way of one warp through a K tile, when no other hides it
    warp_latency: float  # of an instruction
    k_tile_latency: float
    pause_share: float  # of a K tile's MMAs, where the warp waits for them
    running_share: float  # the same, where it decodes meanwhile
    # The epilogue and stream-K's fix-up
    tile_clocks: float
    store_clocks: float  # for each output
    merge_clocks: float  # for each accumulator of each K slice but the first
    fixup_us: float
    tagged_fixup_us: float
    tagged_cost: float  # of a byte that is polled, against other partial accumulators
    partial_bytes_per_clock: float
    partial_bytes_per_clock_in_all: float
    peer_us: float  # for each CTA that shares a tile
    # Where the operands are not swapped
    unswapped_us: float
    unswapped_overlap: float
    unswapped_slowdown: float
    unswapped_shared_bytes_per_clock: float
    unswapped_store_clocks: float
    unswapped_issue_cost: float
    unswapped_k_tile_overhead: float
    unswapped_promote_cost: float
    contended_bytes_per_clock: float  # loads take shared memory from the tensor cores for this long
    row_scale_clocks: float  # and each of A's scales for this long
    unswapped_memory_latency: float
    part_latency: float  # from one part's last wgmma to the next one's first, besides the promotion itself
    unswapped_k_tile_latency: float
    column_scale_cost: float  # of reading and applying a scale for each column, against a promotion without
    box_wait_clocks: float  # for each box of the output that must wait for a buffer
    # Clusters, transposing, operands as stored, and scales that threads load
    cluster_us: float
    cluster_idle_share: float  # of DRAM's time, lost while a stage waits for the slower of its CTAs
    multicast_share: float  # of what a CTA would ask L2 for by itself
    copy_cost: float  # of a byte that a pre-pass or the packer moves, against DRAM's time for it
    transposing_cost: float  # instructions for each register of B that is transposed
    gather_cost: float  # instructions that collect a word of codes from where they are stored
    row_scale_cost: float  # instructions for each of A's scales that a thread of a swapped kernel reads
    row_scale_latency: float  # of a K tile, where a swapped kernel's producers load A's scales
    field_latency: float  # of a K tile, where producers compute B's group fields


RATES_FILE = Path(__file__).with_name("rates.json")
RATES = Rates(**json.loads(RATES_FILE.read_text()))
