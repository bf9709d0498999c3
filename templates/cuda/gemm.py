"""The tensor-core GEMM: persistent and warp-specialized, with producers that fill a pipeline for the consumers."""

from __future__ import annotations

from garrison_dsl.plan.stages import TensorCoreStage
from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates.compat import T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.components import epilogue_for, loaders_for, mma_for, row_map_for
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.dependent_launch import start_next_launch, wait_for_earlier_launch
from garrison_dsl.templates.cuda.fixup import StreamKFixup, add_k_slices
from garrison_dsl.templates.cuda.mma import Mma
from garrison_dsl.templates.cuda.mma_sync import LoadingMmaSync
from garrison_dsl.templates.cuda.pipeline import Pipeline
from garrison_dsl.templates.cuda.producer import Producer
from garrison_dsl.templates.cuda.prologue import run_prologue
from garrison_dsl.templates.cuda.scale_ring import ScaleWriter, init_scale_ring
from garrison_dsl.templates.cuda.scheduler import TileScheduler
from garrison_dsl.templates.cuda.tcgen05_issuer import feed_tensor_core
from garrison_dsl.templates.declarations import Index
from garrison_dsl.templates.scope import Scope


@T.macro
def kernel(scope: Scope, stage: TensorCoreStage, block: Index, tid: Index) -> None:
    T.annotate_min_blocks_per_sm(stage.tiling.ctas_per_sm)
    cta = Cta.enter(scope, stage, block, tid)
    pipeline = Pipeline(cta)
    mma_for(stage).set_up(cta)
    init_scale_ring(cta)
    pipeline.init(sum([each.arrivals(stage) for each in loaders_for(stage)]), mma_for(stage).arrivals(stage))
    wait_for_earlier_launch(cta, pipeline)
    run_prologue(cta)
    scheduler = TileScheduler(cta, row_map_for(stage)(cta))
    pipeline.sync()
    if stage.tiling.producers > 0 and cta.warp >= stage.tiling.consumers // WARP:
        if stage.registers.are_moved:
            ptx.setmaxnreg_dec(stage.registers.producer)
        if cta.warp < stage.tiling.consumers // WARP + stage.producer_warps:
            produce(cta.as_producer(), scheduler, pipeline)
        elif stage.tmem is not None:
            feed_tensor_core(cta, scheduler, pipeline)
        elif stage.scale_batch > 0:
            ScaleWriter(cta, scheduler.row_map).run(scheduler)
    else:
        if stage.registers.are_moved:
            ptx.setmaxnreg_inc(stage.registers.consumer)
        consume(cta.as_consumer(), scheduler, pipeline)


@T.macro
def produce(cta: Cta, scheduler: TileScheduler, pipeline: Pipeline) -> None:
    producer, units = _producer(cta, scheduler, pipeline), scheduler.units()
    while units.remain():
        unit = units.next()
        if unit.rows.valid != 0:
            producer.begin(unit)
            for i in T.serial(unit.k_tiles):
                producer.load(unit, i)
        units.finish()
    start_next_launch(cta)
    producer.finish()


@T.macro
def consume(cta: Cta, scheduler: TileScheduler, pipeline: Pipeline) -> None:
    mma, units = _mma(cta, scheduler, pipeline), scheduler.units()
    epilogue = epilogue_for(cta.stage)
    while units.remain():
        unit = units.next()
        # What the epilogue reads for its columns is cold. Where registers allow, it is fetched during the first load.
        early = epilogue(cta, scheduler.row_map, unit, mma.acc) if mma.has_spare_registers else None
        mma.multiply(unit)
        add_k_slices(cta, mma.acc)
        if cta.k_slice == 0:  # noqa: SIM102 (the fix-up adds statements, so it cannot stand inside an `and`)
            if StreamKFixup(cta, scheduler, mma.acc).exchange(unit):
                (epilogue(cta.after_main_loop(), scheduler.row_map, unit, mma.acc) if early is None else early).write()
        units.finish()
    mma.finish()
    epilogue.finish(cta)


def _producer(cta: Cta, scheduler: TileScheduler, pipeline: Pipeline) -> Producer:
    loaders = [loader(cta, scheduler.row_map, pipeline) for loader in loaders_for(cta.stage)]
    return Producer(cta, pipeline.producer(cta), loaders)


def _mma(cta: Cta, scheduler: TileScheduler, pipeline: Pipeline) -> Mma:
    if cta.tiling.producers:
        return mma_for(cta.stage)(cta, pipeline)
    return LoadingMmaSync(cta, pipeline, _producer(cta, scheduler, pipeline))
