"""How the tensor-core kernel's work is divided among persistent CTAs.

CTAs first take whole output tiles in turn. The last, partial wave uses stream-K: its K tiles are laid end to end and
divided evenly, so split-K is only a special case.

    output tiles   | 0 | 1 | 2 |     3     |     4     |
    CTAs           | 0 | 1 | 2 |   0   |   1   |   2   |      CTA 1 ends tile 3 and starts tile 4

The CTAs of a cluster go through the same steps on neighbouring tiles, so here they count as one CTA with one tile.

The host computes these sizes once for a launch. In a grouped GEMM the number of tiles depends on the data, so the
device evaluates the same `partition`.
"""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, Int, Size, op, product
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS
from garrison_dsl.plan.stages import TensorCoreStage
from garrison_dsl.plan.tiling import Tiling

Derived = dict[Size, Expr]  # each value may use the keys before it

GRID = Size("$blocks")  # the number of CTAs; export manifests store it under this name
SPLIT_K = Size("$split_k")
ROWS = Size("$rows")  # M, over all batches
TILE_ROWS = Size("$tile_rows")  # of an M tile; at most block_m
M_TILES = Size("$m_tiles")
EMPTY_TILES = Size("$empty_tiles")  # the first M tiles of a gathered GEMM, whose rows have no matrix
BATCH_ROWS, BATCH_TILES = Size("$batch_rows"), Size("$batch_tiles")  # the rows and the M tiles that meet one matrix
SORT_TRIPS = Size("$sort_trips")  # of the loop over gathered rows' ids; 0 if an earlier GEMM has sorted them
RUNS_PROLOGUE = Size("$runs_prologue")  # 1 if the statements before the GEMM have no launch of their own
PREFETCHED = Size("$prefetched")  # the K tiles whose weights a CTA asks L2 for before it waits for the launch before
WHOLE_TILES = Size("$whole_tiles")  # the output tiles before the stream-K wave
PEERS = Size("$peers")  # the CTAs that take part in stream-K
GRANULE, GRANULES = Size("$granule"), Size("$granules")  # stream-K deals out GRANULES units of GRANULE K tiles
SHARE, FRACTION = Size("$share"), Size("$fraction")  # the whole and the fractional part of GRANULES / PEERS

PARTIALS, SORTED_ROWS = "$partials", "$sorted_rows"  # workspace. After the sorted rows, each group's count
FRACTION_ONE = 1 << 20  # a fixed point saves the device a division. It is exact for 1024 CTAs, and fits for 2047
PACKET_BYTES, _WARP_TAGS = 16, 32
_PREFETCHED_BYTES = 36000  # for each SM: what an H100's DRAM delivers in the 1.6 us between two launches


def copies_of(key: str) -> tuple[str, Size]:
    """The workspace in which each CTA has its own copy of what a prologue stores, and the bytes of one copy."""
    return f"$copies_of_{key}", Size(f"$bytes_of_{key}")


def row_sizes(stage: TensorCoreStage) -> Derived:
    block_m, matrices, extents = stage.tiling.block_m, stage.matrices, [axis.extent for axis in stage.rows]
    if matrices.groups:
        trips = op("max", op("cdiv", ROWS, stage.threads * sort_batch(stage.tiling)), 1)
        return {ROWS: stage.m, TILE_ROWS: op("min", ROWS, block_m), SORT_TRIPS: trips}
    # TMA takes several times as long over a row past the end, so a batch's tiles are equally high if they are few.
    height = op("cdiv", BATCH_ROWS, op("max", BATCH_TILES, 1)) if stage.tiling.swapped else op("min", ROWS, block_m)
    return {
        ROWS: stage.m,
        BATCH_ROWS: product(*extents[matrices.batch_axes :]),
        BATCH_TILES: op("cdiv", BATCH_ROWS, block_m),
        TILE_ROWS: height,
        M_TILES: product(*extents[: matrices.batch_axes]) * BATCH_TILES,
    }


def cluster_tiles(stage: TensorCoreStage) -> tuple[Expr, Expr]:
    """How many tiles of a whole cluster lie along M and along N."""
    tiling = stage.tiling
    return (M_TILES + (tiling.cluster_m - 1)) // tiling.cluster_m, stage.n_tiles // tiling.cluster_n


def partition(stage: TensorCoreStage) -> Derived:
    """Each peer CTA gets SHARE + FRACTION / FRACTION_ONE granules, of GRANULE K tiles each."""
    tiles, k_tiles, grid = product(*cluster_tiles(stage)), stage.k_tiles, GRID // stage.tiling.cluster
    # A CTA sorts the rows that it needs, so gathered tiles are dealt in runs: each CTA then meets few matrices.
    # Tiles with no matrix cost next to nothing, so they are taken in turn, and count for no share.
    in_runs = stage.matrices.kind == "gathered"
    shared = tiles - WHOLE_TILES
    return {
        WHOLE_TILES: EMPTY_TILES * stage.n_tiles if in_runs else tiles - tiles % grid,
        PEERS: op("max", op("min", grid, shared * op("min", SPLIT_K, k_tiles)), 1),
        GRANULE: op("where", op("==", SPLIT_K, 1), k_tiles, 1) if in_runs else Int(1),
        GRANULES: shared * k_tiles // GRANULE,
        SHARE: GRANULES // PEERS,
        FRACTION: op("cdiv", GRANULES % PEERS * FRACTION_ONE, PEERS),
    }


def can_prefetch(stage: TensorCoreStage) -> bool:
    """Whether a CTA can tell which weights it needs without reading a tensor, and ask for them in bulk."""
    first = stage.products[0]
    return stage.matrices.kind == "flat" and first.span is None and (bool(stage.packings) or first.b.copy == "TMA")


def prefetched(stage: TensorCoreStage) -> Derived:
    """Loads queue up behind prefetches. So more pay only where an SM can catch up, with few rows and much work left."""
    tiling, is_light = stage.tiling, stage.tiling.block_m <= 2 * stage.recipes[0].bits
    tile_bytes = sum(each.b.tile_bytes for each in stage.products)
    of_an_sm = tiling.ctas_per_sm * tiling.block_n // PACKED_ROWS * tile_bytes * tiling.k_tile // K_TILE
    usual = max(_PREFETCHED_BYTES // of_an_sm, 1)
    half_of_all = op("min", WHOLE_TILES, 1) * stage.k_tiles + SHARE // 2
    return {PREFETCHED: op("min", op("max", half_of_all, usual), 2 * usual) if is_light else Int(usual)}


def rasterization_group(tiling: Tiling, gathered: bool) -> int:
    """How many M tiles run side by side, so that they share their weights in L2."""
    return 1 if gathered or tiling.block_m <= 32 else 8


def sort_batch(tiling: Tiling) -> int:
    """How many rows a thread reads the ids of at once. Tall tiles are picked for many rows, so they read more."""
    return 16 if tiling.block_m >= 64 else 8 if tiling.block_m >= 32 else 4


def tags_every_packet(products: int, tiling: Tiling) -> bool:
    """A tag in each packet doubles the fix-up's traffic but saves a trip to L2, which suits a small tile."""
    return products * tiling.block_m * tiling.block_n <= 4096


def partials_bytes(products: int, tiling: Tiling) -> int:
    """The workspace in which one CTA leaves its partial accumulators and their tags."""
    tile = products * tiling.block_m * tiling.block_n * 4
    return 2 * tile if tags_every_packet(products, tiling) else tile + _WARP_TAGS * PACKET_BYTES
