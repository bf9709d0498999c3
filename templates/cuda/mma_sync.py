"""The main loop for mma.sync: each warp multiplies by itself, with both operands in its registers."""

from __future__ import annotations

from garrison_dsl.plan.tiling import WARP
from garrison_dsl.templates.compat import Buffer, PrimExpr, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import Cta
from garrison_dsl.templates.cuda.decoder import Steps
from garrison_dsl.templates.cuda.instruction import mma_sync
from garrison_dsl.templates.cuda.mma import DecodingMma, OwnKTiles
from garrison_dsl.templates.cuda.pipeline import Pipeline
from garrison_dsl.templates.cuda.producer import Producer
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.declarations import Index, clear, let, local
from garrison_dsl.templates.intrinsics import function


class MmaSync(DecodingMma):
    most_accumulators_to_prefetch = 32  # A's fragments take registers too

    def __init__(self, cta: Cta, pipeline: Pipeline) -> None:
        super().__init__(cta, pipeline)
        self.mma = mma_sync(cta.scope, cta.stage)

    @T.inline
    def _main_loop(self, unit: WorkUnit, own: OwnKTiles) -> None:
        promotion, block_k = self.stage.promotion, self.tiling.block_k
        for i in T.serial(own.count):
            stage = self.stages.acquire()
            is_signed = self._has_negative_a_scales(stage) if self.instruction.ignores_signs else False
            for number, run in list(enumerate(self._runs(block_k if promotion is None else promotion))):
                for steps in [each for each in self._runs(block_k) if each[0] in run]:
                    self.decoder.decode(unit, stage, own[i], steps)
                if promotion is not None:
                    clear(self.sums)
                if is_signed:
                    self._issue(unit, stage, run, moves_signs=True)
                else:
                    self._issue(unit, stage, run, moves_signs=False)
                if promotion is not None:
                    self.promoter.promote_all(unit, stage, number)
                if number == 0:
                    self._during_k_tile(unit, own, i)
            self.stages.release(stage)

    def _during_k_tile(self, unit: WorkUnit, own: OwnKTiles, number: Index) -> None:
        """After a K tile's first run."""

    @T.inline
    def _issue(self, unit: WorkUnit, stage: Index, run: Steps, moves_signs: bool) -> None:
        """One ldmatrix brings eight rows of A for two instructions. These share a word of scales, or have one each."""
        cta, a, lane, scaled = self.cta, self.stage.a, self.cta.lane, self.instruction.scale is not None
        b_scales = {step: self._b_scales(unit, stage, step) for step in run if scaled}
        for pair in sorted({step // 2 for step in run}):
            for n8 in T.unroll(self.tiling.block_m // 8):
                a_frag, steps = cta.scope.fragment("a_frag", (2, 2), a.mma_dtype, a.bits), _among(run, pair)
                ptx.ldmatrix(
                    a_frag[0, 0, 0],
                    cta.a_chunk(stage, pair // 2, n8 * 8 + lane % 8, lane // 8 + pair % 2 * 4, lane % 8),
                )
                a_scales = self._a_scales(stage, steps, n8, a_frag, moves_signs) if scaled else None
                for step in steps:
                    for tile in T.unroll(self.stage.mma_tiles):
                        scales = (b_scales[step][tile], a_scales[step]) if a_scales is not None else ()
                        b_frag = self.decoder.b_frag
                        self.mma(
                            self.sums[cta.acc_index(tile, n8)],
                            b_frag[tile, step, 0, 0],
                            a_frag[step % 2, 0, 0],
                            *scales,
                        )

    @T.inline
    def _b_scales(self, unit: WorkUnit, stage: Index, step: int) -> Buffer:
        """A word for each MMA tile. Of the four lanes that share two rows, the first two hand in one row's each."""
        b_scales, (word, byte) = local("b_scales", (self.stage.mma_tiles,), "uint32"), self.instruction.scales_of(step)
        b_frag = self.decoder.b_frag
        for product, b in list(enumerate(each.b for each in self.stage.products)):
            for tile in T.unroll(self.tiling.mma_tiles):
                both = self.decoder.read(b.recipe.scales[word], unit, stage, product, tile, "uint32")
                number = product * self.tiling.mma_tiles + tile
                if self.instruction.ignores_signs and not b.is_checked:
                    for register in (0, 1, 2, 3):
                        self._move_sign(both[register % 2], register // 2, b_frag, (number, step, register, 0))
                own = function("prmt", "uint32", *both, self.cta.lane % 2 * 0x4444 + (0x3210 >> 4 * byte))
                b_scales[number] = _unsigned(own) if self.instruction.ignores_signs and not b.is_checked else own
        return b_scales

    def _a_scales(
        self, stage: Index, steps: Steps, n8: Index, a_frag: Buffer, moves_signs: bool
    ) -> dict[int, PrimExpr]:
        """For each step, a word whose first bytes are its scales."""
        row, words, scales = n8 * 8 + self.cta.lane // 4, dict[int, PrimExpr](), dict[int, PrimExpr]()
        for step in steps:
            word, byte = self.instruction.scales_of(step)
            if word not in words:
                words[word] = let("a_word", self.cta.smem["a_scales"][stage, word, row])
            scales[step] = let("a_scales", words[word] >> 8 * byte) if byte else words[word]
            if moves_signs:
                for register in range(2):
                    self._move_sign(scales[step], register, a_frag, (step % 2, register, 0))
                scales[step] = let("a_sizes", _unsigned(scales[step]))
        return scales

    def _has_negative_a_scales(self, stage: Index) -> PrimExpr:
        """No quantizer makes one, and moving their signs would take the ALUs as long as the MMAs take."""
        block_m, signs = self.tiling.block_m, T.uint32(0)
        for first in range(0, 2 * block_m, 4 * WARP):
            four, place = local("four_rows", (4,), "uint32"), (first + self.cta.lane * 4) % (2 * block_m)
            ptx.ld_shared(four[0], self.cta.smem["a_scales"][stage, place // block_m, place % block_m], 16)
            signs = signs | four[0] | four[1] | four[2] | four[3]
        return let("is_signed", ptx.vote_popc((signs & T.uint32(0x80808080)) != 0) != 0)

    def _move_sign(self, scales: PrimExpr, half: int, fragment: Buffer, register: tuple[Index, ...]) -> None:
        """A negative scale's sign goes onto the FP4 codes that it covers, in one half of an instruction's K."""
        signs = function("prmt", "uint32", scales, 0, (self.cta.lane % 4 // 2 + 2 * half + 8) * 0x1111)
        flips = function("lop3_and_or", "uint32", signs, T.uint32(0x88888888), 0)
        ptx.mov_b32(fragment[register], ptx.as_b32(fragment[register]) ^ flips)


class LoadingMmaSync(MmaSync):
    """Without `setmaxnreg`, producer warps would take registers that a large tile needs. These consumers load too."""

    def __init__(self, cta: Cta, pipeline: Pipeline, producer: Producer) -> None:
        super().__init__(cta, pipeline)
        self.producer, self.ahead = producer, cta.tiling.stages // cta.tiling.k_slices - 1

    def finish(self) -> None:
        self.producer.finish()

    def _main_loop(self, unit: WorkUnit, own: OwnKTiles) -> None:
        self._fill_pipeline(unit, own)
        super()._main_loop(unit, own)

    @T.inline
    def _fill_pipeline(self, unit: WorkUnit, own: OwnKTiles) -> None:
        if own.count > 0:
            self.producer.begin(unit)
        for i in T.serial(T.min(own.count, self.ahead)):
            self.producer.load(unit, own.number(i))

    @T.inline
    def _during_k_tile(self, unit: WorkUnit, own: OwnKTiles, number: Index) -> None:
        """By now the other warps have usually freed the stage before this one."""
        if number + self.ahead < own.count:
            self.producer.load(unit, own.number(number + self.ahead))


def _among(run: Steps, pair: int) -> Steps:
    return tuple(step for step in run if step // 2 == pair)


def _unsigned(scales: PrimExpr) -> PrimExpr:
    return function("lop3_and_or", "uint32", scales, 0x7F7F7F7F, 0)
