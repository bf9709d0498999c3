"""Which component serves each value of a plan. A new loader, row map or MMA family is one more entry here."""

from __future__ import annotations

from garrison_dsl.plan.stages import TensorCoreStage
from garrison_dsl.templates.cuda.epilogue import Epilogue
from garrison_dsl.templates.cuda.epilogue_swapped import SwappedEpilogue
from garrison_dsl.templates.cuda.epilogue_unswapped import UnswappedEpilogue
from garrison_dsl.templates.cuda.grouped_rows import GatheredRows, RaggedRows
from garrison_dsl.templates.cuda.loaders import CpAsyncLoader, Loader, TmaLoader
from garrison_dsl.templates.cuda.mma import Mma
from garrison_dsl.templates.cuda.mma_sync import MmaSync
from garrison_dsl.templates.cuda.rows import DenseRows, RowMap
from garrison_dsl.templates.cuda.scale_copier import ScaleCopier, copies_scales
from garrison_dsl.templates.cuda.scale_loader import ScaleLoader
from garrison_dsl.templates.cuda.scale_sources import scale_sources
from garrison_dsl.templates.cuda.tcgen05 import Tcgen05
from garrison_dsl.templates.cuda.wgmma import Wgmma
from garrison_dsl.templates.cuda.wgmma_promoting import PromotingWgmma
from garrison_dsl.templates.cuda.wgmma_unswapped import UnswappedWgmma

_LOADERS = {"TMA": TmaLoader, "bulk copy": TmaLoader, "cp.async": CpAsyncLoader}
_ROW_MAPS = {"flat": DenseRows, "batched": DenseRows, "ragged": RaggedRows, "gathered": GatheredRows}
_FAMILIES = {"mma": MmaSync, "wgmma": Wgmma, "tcgen05": Tcgen05}


def loaders_for(stage: TensorCoreStage) -> list[type[Loader]]:
    """Operands that are copied in the same way share a loader, and so its arrival."""
    loaders: list[type[Loader]] = [_LOADERS[operand.copy] for operand in (stage.products[0].b, stage.a)]
    if copies_scales(stage):
        loaders.insert(0, ScaleCopier)
    if scale_sources(stage) and not stage.scale_batch:
        loaders.append(ScaleLoader)
    return list(dict.fromkeys(loaders))


def row_map_for(stage: TensorCoreStage) -> type[RowMap]:
    return _ROW_MAPS[stage.matrices.kind]


def mma_for(stage: TensorCoreStage) -> type[Mma]:
    if not stage.tiling.swapped:
        return UnswappedWgmma
    return PromotingWgmma if stage.parts else _FAMILIES[stage.instruction.family]


def epilogue_for(stage: TensorCoreStage) -> type[Epilogue]:
    return SwappedEpilogue if stage.tiling.swapped else UnswappedEpilogue
