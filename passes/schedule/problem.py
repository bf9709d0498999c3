"""A plan at its expected sizes, reduced to the numbers that its time depends on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import NormalDist

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import Expr, constant, product
from garrison_dsl.passes.schedule.resources import producers_fill_fields
from garrison_dsl.passes.schedule.routes import Route, routed, routes_of
from garrison_dsl.passes.unpack.decoders import count_instructions
from garrison_dsl.plan.operands import StoredMatrix
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.plan.results import Packed, TensorCores
from garrison_dsl.plan.tiling import Tiling

_BANK_CONFLICTS = 2.6  # of eight rows at random, so many lie in the busiest eighth of the banks, on average


@dataclass(frozen=True)
class Problem:
    """The sizes that time depends on. Only matrices that get any rows count."""

    matrices: int
    rows: int  # of each matrix, on average
    spread: float  # their standard deviation
    columns: int
    products: int
    packed_tile_bytes: int  # of all products together
    decode_instructions: float  # instructions for a thread's part of one packed tile of each product
    table_instructions: int  # how many more it takes without a table of pairs
    transposed_registers: int  # of those that a thread decodes from these tiles
    bank_conflicts: float  # how many times over a look-up takes its banks, unless a table has a copy in each
    promote_instructions: float  # instructions for each accumulator in a K tile
    a_scales: int  # of each row in a K tile
    is_gathered: bool  # then stream-K covers every tile
    depends_on_data: bool
    depth: int  # K
    promotion: int  # after this many products; 0 for none
    b_scales: int  # of each column in a K tile, unless neighbours share them
    threads_copy: tuple[bool, bool]  # whether A, and B, come by cp.async
    fills_fields: bool  # producers compute B's group fields
    copied_bytes: int  # that earlier launches of the call read and write, for this route's sake
    copies: int  # those launches

    def k_tiles_of(self, tiling: Tiling) -> int:
        return -(-self.depth // tiling.k_tile)

    def tiles(self, tiling: Tiling) -> int:
        row_tiles = m_tiles_of(self.rows, self.spread, tiling.block_m)
        m_tiles = -(-round(self.matrices * row_tiles) // tiling.cluster_m) * tiling.cluster_m
        return m_tiles * -(-self.columns // tiling.block_n)


@lru_cache(maxsize=1024)
def m_tiles_of(rows: int, spread: float, block_m: int) -> float:
    """The M tiles of one matrix, on average."""
    if not spread:
        return -(-rows // block_m)
    certain, counts = max(int(rows - 4 * spread) // block_m, 0) + 1, NormalDist(rows, spread)
    ends = range(certain * block_m, int(rows + 4 * spread), block_m)
    return certain + sum(1 - counts.cdf(end + 0.5) for end in ends)


def launched(problem: Problem, tiling: Tiling, split_k: int, target: Target) -> Tiling:
    # Routing data can make more tiles than expected, so such kernels get every CTA that fits.
    wanted = math.inf if problem.depends_on_data else problem.tiles(tiling) * split_k
    return replace(tiling, split_k=split_k, ctas=int(min(most_ctas(tiling, target), wanted)))


def most_ctas(tiling: Tiling, target: Target) -> int:
    return max(target.sm_count * tiling.ctas_per_sm // tiling.cluster, 1) * tiling.cluster


def problems_of(plan: Packed, cores: TensorCores) -> dict[Route, Problem]:
    plans = {route: routed(plan, Tiling.of_route(*route)) for route in routes_of(plan, cores)}
    return {route: problem_of(own, own.tensor_cores or cores) for route, own in plans.items()}


def problem_of(plan: Packed, cores: TensorCores, least: bool = False) -> Problem:
    """Rows are rounded up, so that nearby sizes share one ranking; `least` errs on the low side instead."""

    def expected(expr: Expr) -> int:
        return max(constant(expr, plan.request.all_sizes), 1)

    rows, matrices = expected(plan.row_count), cores.matrices
    if matrices.groups:
        used, each, spread = _grouped_rows(rows, matrices.count, least)
    else:
        used, spread = expected(product(*(axis.extent for axis in plan.rows[: matrices.batch_axes]))), 0.0
        each = -(-rows // used)
        each = each if least else _round_up(each, bits=2, finest=8)
    a_scales = plan.a_plans[0].scales
    both_scaled = bool(plan.recipes[0].scales) and a_scales is not None
    per_promotion = 1 + both_scaled / (1 + plan.recipes[0].shares_scales) + 2 * cores.instruction.sums_integers
    decode_instructions = sum(recipe.cost * len(recipe.registers) for recipe in plan.recipes)
    table_instructions = sum(
        count_instructions(recipe.pairs) - count_instructions(recipe.nibbles) - 2 * len(recipe.pairs)
        for recipe in plan.recipes
    )
    depth, copies = -(-expected(plan.gemms[0].axis.extent) // 64) * 64, list[float]()
    if span := plan.gemms[0].span:
        depth = -(-depth // (64 * expected(span.axis.extent))) * 64
    if plan.packs_on_each_call:
        tiles = expected(plan.recipes[0].coordinates.matrices * plan.packings[0].tiles_of_a_matrix)
        copies += [tiles * packing.packed_tile_bytes for packing in plan.packings]
    if isinstance(plan.b_plans[0].origin, StoredMatrix):  # any packed tiles are decoded first
        copies += [
            expected(each.tiles_of_a_matrix) * (each.packed_tile_bytes + b.tile_bytes) / 2
            for each, b in zip(plan.packings, plan.b_plans)
        ]
    if cores.pre_pass and cores.a_as_stored:
        copies.append(each * depth * cores.instruction.bits / 8)
    return Problem(
        matrices=used,
        rows=each,
        spread=spread,
        columns=expected(plan.column.extent),
        products=len(plan.gemms),
        packed_tile_bytes=sum(b.tile_bytes for b in plan.b_plans),
        decode_instructions=decode_instructions - table_instructions,
        table_instructions=table_instructions,
        transposed_registers=cores.transposed * sum(len(recipe.registers) for recipe in plan.recipes),
        bank_conflicts=_BANK_CONFLICTS * max(len(b.recipe.tables) for b in plan.b_plans),
        promote_instructions=per_promotion * K_TILE / cores.promotion if cores.promotion else 0,
        a_scales=K_TILE // a_scales.group_size if a_scales else 0,
        is_gathered=matrices.kind == "gathered",
        depends_on_data=bool(matrices.groups),
        depth=depth,
        promotion=cores.promotion or 0,
        b_scales=0 if plan.recipes[0].shares_scales else len(plan.recipes[0].scales),
        threads_copy=(plan.a_plans[0].copy == "cp.async", plan.b_plans[0].copy == "cp.async"),
        fills_fields=producers_fill_fields(plan),
        copied_bytes=round(2 * sum(copies)),
        copies=len(copies),
    )


def _grouped_rows(rows: int, count: int, least: bool) -> tuple[int, int, float]:
    """If each row picks its matrix at random: how many get any, and the mean and deviation of their rows."""
    used = max(round(count * (1 - (1 - 1 / count) ** rows)), 1)
    if least:
        return max(used // 2, 1), max(rows // count // 2, 1), 0.0
    each = _round_up(round(rows / used), bits=4, finest=1)
    return used, each, math.sqrt(each * (1 - 1 / used))


def _round_up(rows: int, bits: int, finest: int) -> int:
    """Round up to this many leading bits, but to a multiple of at least `finest` and at most 128."""
    grid = min(max(1 << rows.bit_length() >> bits, finest), 128)
    return -(-rows // grid) * grid
