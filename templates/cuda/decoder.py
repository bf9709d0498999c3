"""From a stage's tiles of B to fragments of the carrier, by the plan's recipes."""

from __future__ import annotations

from collections.abc import Sequence

from garrison_dsl.ir.expr import Expr, op, substitute, walk
from garrison_dsl.ir.lowered import Register, word
from garrison_dsl.plan.operands import Stored
from garrison_dsl.plan.packing import K_TILE, PACKED_ROWS, WARP_ROWS, code_word, group_word
from garrison_dsl.templates.compat import BufferLoad, PrimExpr, T
from garrison_dsl.templates.cuda import ptx
from garrison_dsl.templates.cuda.cta import BOX_CHUNKS, INSTRUCTION_CHUNKS, Cta
from garrison_dsl.templates.cuda.scheduler import WorkUnit
from garrison_dsl.templates.declarations import Index, let, local

Steps = tuple[int, ...]  # some neighbouring instructions of a K tile, by their numbers


class Decoder:
    """Fills `b_frag`, which holds four registers for each MMA tile and each instruction of a K tile."""

    def __init__(self, cta: Cta) -> None:
        self.cta, self.scope, self.stage, b = cta, cta.scope, cta.stage, cta.stage.products[0].b
        self.steps = K_TILE // cta.stage.instruction.k
        self.b_frag = cta.scope.fragment("b_frag", (cta.stage.mma_tiles, self.steps, 4), b.mma_dtype, b.bits)
        self._pair_table = self._fill_pair_table() if cta.tiling.pair_table else None

    @T.inline
    def decode(self, unit: WorkUnit, stage: Index, k_tile: Index, steps: Steps) -> None:
        """For all of the warpgroup's MMA tiles."""
        for product in tuple(range(len(self.stage.products))):
            if self.stage.transposed:
                for k_half in tuple(range(steps[0] * 2 // self.steps, (steps[-1] + 1) * 2 // self.steps)):
                    self._decode_transposed(unit, stage, k_tile, product, k_half)
            else:
                for tile in T.unroll(self.cta.tiling.mma_tiles):
                    self.decode_tile(unit, stage, steps, product, tile)

    def decode_tile(self, unit: WorkUnit, stage: Index, steps: Steps, product: int, tile: Index) -> None:
        registers = [(step, register) for step in steps for register in range(4)]
        exprs = [self.stage.recipes[product].registers[4 * step + register] for step, register in registers]
        for (step, register), value in zip(registers, self.read(exprs, unit, stage, product, tile, "uint32")):
            ptx.mov_b32(self.b_frag[product * self.cta.tiling.mma_tiles + tile, step, register, 0], value)

    def read(
        self, exprs: Sequence[Expr], unit: WorkUnit, stage: Index, product: int, tile: Index, dtype: str
    ) -> list[PrimExpr]:
        """Expressions of a recipe, for this thread's rows of B in one MMA tile."""
        cta = self.cta
        packed = cta.warpgroup * cta.tiling.mma_tiles + tile
        row_block = unit.n_tile * (cta.tiling.block_n // PACKED_ROWS) + packed
        values = self._with_words(exprs, unit, stage, product, packed, row_block, cta.warp_in_group, cta.lane)
        return self.scope.evaluate_all(values, dtype)

    @T.inline
    def _fill_pair_table(self) -> Expr:
        """Returns the address of this lane's first entry. The first stages are still on their way meanwhile."""
        cta, recipe, table = self.cta, self.stage.recipes[0], self.cta.smem["pair_table"]
        threads, quads = cta.tiling.consumers, (16 << recipe.bits) * 8
        for trip in T.serial(-(-quads // threads)):
            quad = trip * threads + cta.k_slice * cta.tiling.slice_threads + cta.tid
            if quads % threads == 0 or quad < quads:
                codes = word("shr", self.scope.symbol(quad), 3)
                entry = self.scope.evaluate(substitute(recipe.pairs[0], {recipe.nibbles[0]: codes}), "uint32")
                ptx.st_shared_v4(table[0, quad * 4], entry, entry, entry, entry)
        ptx.bar_sync(ptx.ALL_CONSUMERS, threads)
        return self.scope.symbol(let("lane_table", ptx.cvta_shared(table[0, cta.lane])))

    @T.inline
    def _decode_transposed(self, unit: WorkUnit, stage: Index, k_tile: Index, product: int, k_half: int) -> None:
        """Each warp decodes a quarter of a packed tile's width, for all its rows, and transposes 8 x 8 at a time."""
        # One chain of branches, or the compiler would keep the old fragments alive for a warp that takes none.
        if self.cta.warp_in_group == 0:
            self._decode_quarter(unit, stage, k_tile, product, k_half, 0)
        elif self.cta.warp_in_group == 1:
            self._decode_quarter(unit, stage, k_tile, product, k_half, 1)
        elif self.cta.warp_in_group == 2:
            self._decode_quarter(unit, stage, k_tile, product, k_half, 2)
        else:
            self._decode_quarter(unit, stage, k_tile, product, k_half, 3)

    @T.inline
    def _decode_quarter(
        self, unit: WorkUnit, stage: Index, k_tile: Index, product: int, k_half: int, quarter: int
    ) -> None:
        lane, exprs = self.cta.lane, self.stage.recipes[product].registers[8 * quarter : 8 * quarter + 8]
        # A thread stands in for the lane whose rows, once transposed, are the ones that the instruction expects here.
        stand_in = (lane // 8 + lane // 4 % 2 * 4) * 4 + lane % 4
        for step in T.unroll(4):
            packed, row_block = self.cta.warpgroup * 2 + k_half, k_tile * 2 + k_half
            values = self._with_words(exprs, unit, stage, product, packed, row_block, step, stand_in)
            words = self.scope.evaluate_all(_transposed(values), "uint32")
            for number in tuple(range(8)):
                register = number % 2 * 2 + number // 2 % 2
                ptx.mov_b32(self.b_frag[product * 2 + number // 4, k_half * 4 + step, register, 0], words[number])

    def _with_words(
        self,
        exprs: Sequence[Expr],
        unit: WorkUnit,
        stage: Index,
        product: int,
        packed: Index,
        row_block: Index,
        warp: Index,
        lane: Index,
    ) -> list[Expr]:
        """Load the words of B that these expressions of a recipe use, and put them in their place."""
        scope, recipe, used = self.scope, self.stage.recipes[product], set(walk(*exprs))
        read = self._stored_words if isinstance(self.stage.products[product].b.origin, Stored) else self._packed_words
        known, axes = read(used, stage, product, packed, warp, lane), recipe.coordinates
        known.update(axes.of_matrix(scope.below(unit.rows.matrix, self.stage.matrices.count)))
        first_row = scope.symbol(row_block * PACKED_ROWS + warp * WARP_ROWS + lane // 4 * 2, 2**31 - 2)
        known.update((axes.thread_row(which), op("min", first_row + which, axes.row.extent - 1)) for which in range(2))
        return [substitute(expr, known) for expr in exprs]

    def _stored_words(
        self, used: set[Expr], stage: Index, product: int, packed: Index, warp: Index, lane: Index
    ) -> dict[Expr, Expr]:
        """A thread wants rows 2g and 2g + 1, but eight even rows would meet in four of the swizzle's eight places.

        So ldmatrix brings the upper half of the warp its odd rows first, and those threads swap their registers.
        """
        tiles, b, known = self.cta.smem[f"b_stored{product}"], self.stage.products[product].b, dict[Expr, Expr]()
        row = lane % 8 * 2 + (lane // 8 + lane // 4) % 2
        for step in range(self.steps):
            words = [code_word(4 * step + register) for register in range(4)]
            if used.intersection(words):
                box, chunk = divmod(step * INSTRUCTION_CHUNKS, BOX_CHUNKS)
                column, codes = ((chunk + lane // 16) ^ (row % 8)) * b.chunk_values, local("codes", (4,), "uint32")
                ptx.ldmatrix_x4(codes[0], tiles[stage, box, packed * PACKED_ROWS + warp * WARP_ROWS + row, column])
                for register, each in enumerate(words):
                    known[each] = self.scope.symbol(T.Select(lane < 16, codes[register], codes[register ^ 1]))
        return known

    def _packed_words(
        self, used: set[Expr], stage: Index, product: int, packed: Index, warp: Index, lane: Index
    ) -> dict[Expr, Expr]:
        scope, recipe, packing = self.scope, self.stage.recipes[product], self.stage.packings[product]
        known, tiles = dict[Expr, Expr](), self.cta.smem[f"b_packed{product}"]

        def load(name: str, words: list[Register], source: BufferLoad, size: int) -> None:
            array = local(name, (len(words),), "uint32")
            ptx.ld_shared(array[0], source, size)
            known.update((each, scope.symbol(array[i])) for i, each in enumerate(words))

        for k_half in range(2):
            first = 0
            for count in packing.load_words:
                words = [code_word(k_half * recipe.bits + first + i) for i in range(count)]
                if used.intersection(words):
                    load(
                        "codes", words, tiles[stage, packed, packing.word_offset(k_half, warp, lane, first)], 4 * count
                    )
                first += count
        for number, field in enumerate(recipe.group_fields):
            needed = [i for i in range(-(-field.thread_bytes // 4)) if group_word(number, i) in used]
            count = next(c for c in (1, 2, 4) if c == 4 or not needed or needed[0] // c == needed[-1] // c)
            for first in sorted({i // count * count for i in needed}):
                source = tiles[stage, packed, packing.field_offset(number, field, warp, lane) + 4 * first]
                words = [group_word(number, first + i) for i in range(count)]
                load(f"field{number}", words, source, min(4 * count, field.thread_bytes))
        for number, pair in enumerate(recipe.pairs):
            if self._pair_table is not None and pair in used:
                codes = substitute(recipe.nibbles[number // 4], known)
                known[pair] = word("look_up_pair", codes, number % 4, self._pair_table)
        return known


def _transposed(registers: list[Expr]) -> list[Expr]:
    """Each two registers hold the even and the odd rows of an 8 x 8 block. They are transposed and interleaved."""
    moved = [word("movmatrix_trans", register) for register in registers]
    return [word("prmt", even, odd, order) for even, odd in zip(moved[::2], moved[1::2]) for order in (0x5410, 0x7632)]
