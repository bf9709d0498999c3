"""The launch of a kernel's GEMM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from garrison_dsl.ir.expr import Expr, Int, Size, op, product, substitute
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.passes.emit.prologues import Prologue
from garrison_dsl.passes.emit.signatures import Signature
from garrison_dsl.passes.schedule import PLANNERS, resources, tensor_memory
from garrison_dsl.passes.schedule.problem import most_ctas
from garrison_dsl.passes.select import scatters_columns
from garrison_dsl.passes.select.panels import operand_plans
from garrison_dsl.plan import work
from garrison_dsl.plan.encoding import Elementwise
from garrison_dsl.plan.launch import ORDER, Launch, Scratch, TensorMap
from garrison_dsl.plan.operands import SWIZZLE_BYTES, Stored, StoredMatrix
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS, WARP_ROWS
from garrison_dsl.plan.results import Scheduled, TensorCores
from garrison_dsl.plan.stages import GemmStage, Product, TensorCoreStage


def gemm_launch(
    plan: Scheduled, output: Elementwise, tensors: Mapping[str, Tensor], prologue: Prologue | None
) -> tuple[Launch, list[Scratch]]:
    """The launch, and the workspace that only it uses."""
    signature, template = Signature(tensors), PLANNERS[plan.path].template(plan.tiling)
    if plan.tensor_cores:
        stage = _tensor_core_stage(plan, plan.tensor_cores, template, output)
        if prologue:
            stage = replace(stage, prologue=prologue.stage)
            prologue.declare(signature)
        launch, workspace = _tensor_core_launch(plan, stage, signature, tensors)
        return launch, workspace + (prologue.copies(launch.grid) if prologue else [])
    stage = GemmStage(template, products_of(plan), output, plan.tiling)
    signature.read(*(operand.value for each in stage.products for operand in (each.a, each.b)))
    signature.read(output.value, *output.axes)
    signature.write(output.tensor)
    return signature.launch("gemm", stage, op("cdiv", stage.m, plan.tiling.block_m) * stage.n_tiles), []


def products_of(plan: Scheduled) -> tuple[Product, ...]:
    a_plans, b_plans = plan.a_plans, plan.b_plans
    if plan.panels:
        a_plans, b_plans = operand_plans(plan, plan.panels, plan.panels.dot_of(plan.tiling))
    each = zip(plan.gemms, a_plans, b_plans, plan.b_operands)
    return tuple(Product(gemm.axis, a, b, operand.along == plan.column, gemm.span) for gemm, a, b, operand in each)


def _tensor_core_stage(plan: Scheduled, cores: TensorCores, template: str, output: Elementwise) -> TensorCoreStage:
    tiling = plan.tiling.compiled
    return TensorCoreStage(
        template=template,
        products=products_of(plan),
        output=replace(output, value=cores.epilogue),
        tiling=tiling,
        instruction=cores.instruction_of(tiling),
        side_sums=cores.side_sums,
        matrices=cores.matrices,
        promotion=cores.promotion,
        parts=resources.parts_of(plan, tiling),
        encoding=cores.encoding,
        scatters_columns=scatters_columns(plan),
        producer_warps=resources.loading_warps(plan, tiling),
        scale_batch=0 if tiling.swapped else resources.scale_batch(plan),
        registers=resources.registers(plan, tiling),
        smem=resources.shared_memory(plan, tiling),
        tmem=tensor_memory.columns(plan, tiling),
    )


def _tensor_core_launch(
    plan: Scheduled, stage: TensorCoreStage, signature: Signature, tensors: Mapping[str, Tensor]
) -> tuple[Launch, list[Scratch]]:
    tiling, row_sizes = plan.tiling, work.row_sizes(stage)
    _declare_tensors(stage, signature)
    signature.derive({work.SPLIT_K: Int(tiling.split_k)}, passed=False)
    signature.derive(row_sizes)
    signature.derive(_limits(stage, tensors), passed=False)
    grid: Expr = Int(tiling.ctas or most_ctas(tiling, plan.request.target))
    if stage.matrices.groups:
        signature.size(work.SPLIT_K)  # the data decides the number of tiles, so every CTA that fits is started
    else:
        signature.derive(work.partition(stage))
        tiles = product(*work.cluster_tiles(stage)) * tiling.cluster
        for size, value in reversed(row_sizes.items()):
            tiles = substitute(tiles, {size: value})
        grid = op("min", grid, tiles * tiling.split_k)
    if plan.request.target.has_dependent_launch and work.can_prefetch(stage):
        signature.derive(work.prefetched(stage))
    tensor_maps = tuple(dict.fromkeys(_tensor_maps(stage, signature)))
    partials = grid * work.partials_bytes(len(stage.products), tiling) if tiling.split_k > 1 else Int(0)
    workspace = [Scratch(work.PARTIALS, partials)]
    if stage.matrices.kind == "gathered":
        workspace.append(Scratch(work.SORTED_ROWS, (stage.m + stage.matrices.groups + 1) * 4))
    for scratch in workspace:
        signature.tensor(scratch.key, written=True)
    return signature.launch("gemm", stage, grid, tensor_maps), workspace


def _tensor_maps(stage: TensorCoreStage, signature: Signature) -> Iterator[TensorMap]:
    def tensor_map(
        key: str, rows: Expr, columns: Expr, bits: int, pitch: Expr, box_rows: Expr, box_bytes: int = SWIZZLE_BYTES
    ) -> TensorMap:
        def number_or_name(what: str, value: Expr) -> int | str:
            if isinstance(value := simplify(value), Int):
                return value.value
            if not isinstance(size := value, Size):
                signature.derive({(size := Size(f"${what}_of_{key}")): value})
            return signature.size(size)

        shape = number_or_name("rows", rows), number_or_name("columns", columns)
        row_bytes = number_or_name("pitch", pitch * bits // 8)
        return TensorMap(
            signature.tensor(key), *shape, bits // 8, row_bytes, number_or_name("box", box_rows), box_bytes
        )

    a, tiling = stage.a, stage.tiling
    if isinstance(a.origin, Stored) and a.origin.pitch:
        height = Int(tiling.a_rows) if tiling.is_pair else work.TILE_ROWS
        together = max(8 // a.bits, 1)  # packed FP4 is copied as bytes
        length, pitch = a.origin.length // together, a.origin.pitch // together
        rows = stage.rows[-1].extent if a.origin.is_shared else work.ROWS
        yield tensor_map(a.origin.key, rows, length, a.bits * together, pitch, height, a.line_bytes)
    for recipe, packing in zip(stage.recipes, stage.packings):
        if packing.padded:  # its group fields make further lines, which no box takes
            tiles = recipe.coordinates.matrices * packing.tiles_of_a_matrix
            lines = tiles * (packing.packed_tile_bytes // packing.line_bytes)
            matrix = tensor_map(packing.key, lines, Int(K_TILE), 8, Int(packing.line_bytes), Int(PACKED_ROWS))
            yield replace(matrix, pads_fp4=True)
    for operand, rows in ((a, tiling.block_m), *((each.b, tiling.block_n) for each in stage.products)):
        if isinstance(matrix := operand.origin, StoredMatrix) and operand.copy == "TMA":
            boxes, length = matrix.boxes(rows, tiling.k_tile), matrix.line_bytes
            yield tensor_map(matrix.key, matrix.lines, length, 8, length, Int(boxes.lines), boxes.line_bytes)
    if tiling.out_stages:
        output, columns = stage.output.tensor, stage.column.extent
        yield tensor_map(
            output.name, work.ROWS, columns, output.format.paths[""].field.type.bits, columns, Int(WARP_ROWS)
        )


def _declare_tensors(stage: TensorCoreStage, signature: Signature) -> None:
    a = stage.a
    if isinstance(a.origin, Stored):
        signature.tensor(a.origin.key)
        signature.read(a.origin.start, a.origin.present)
    elif isinstance(a.origin, StoredMatrix):
        signature.tensor(a.origin.key)
    if a.scales:
        signature.read(a.scales.word)
    signature.read(*stage.matrices.selectors, stage.k_tiles)
    signature.read(*(part for each in stage.side_sums for part in (each.k, each.a, each.b)))
    if span := stage.products[0].span:
        signature.read(span.begin, span.end)
    for b, recipe in zip((each.b for each in stage.products), stage.recipes):
        signature.tensor(b.origin.key if isinstance(b.origin, StoredMatrix) else b.packing.key)
        if isinstance(b.origin, StoredMatrix):
            signature.read(b.origin.lines, b.origin.first_line, *(field.code for field in recipe.group_fields))
        signature.read(*recipe.registers, *(scale for pair in recipe.scales for scale in pair))
        signature.read(*(table.word for table in recipe.tables))
    signature.read(stage.output.value, *stage.output.axes)
    if stage.scatters_columns:
        signature.tensor(ORDER)
    signature.write(stage.output.tensor)


def _limits(stage: TensorCoreStage, tensors: Mapping[str, Tensor]) -> work.Derived:
    """The kernel counts these in int32, so a call that has more of them is refused."""
    limits, a = work.Derived(), stage.a
    if isinstance(a.origin, Stored) and a.copy == "cp.async":
        limits[Size("$a_chunks")] = product(*tensors[a.origin.key.partition(".")[0]].shape) // a.chunk_values
    if stage.matrices.kind == "gathered":
        m_tiles = op("cdiv", stage.m, stage.tiling.block_m) + stage.matrices.groups
        limits[Size("$most_k_tiles")] = m_tiles * stage.n_tiles * stage.k_tiles
    return limits
