"""The GEMM: decode a tile of each operand into threadgroup memory, and multiply 8 x 8 float32 simdgroup matrices.

Which lane holds which element of a matrix is unspecified, so sums reach the threads through the same memory:

    while multiplying   | block_m rows of `pitch` | block_n columns of `pitch` |
    while collecting    | block_m rows of block_n sums |
"""

from __future__ import annotations

from garrison_dsl.ir.expr import Expr, constant, op
from garrison_dsl.ir.lowered import Register, Var
from garrison_dsl.plan.results import Elementwise, Gemm, Scheduled
from garrison_dsl.plan.tiling import Tiling
from garrison_dsl.templates.body import Body
from garrison_dsl.templates.in_place import Tile, tiles
from garrison_dsl.templates.metal import runs
from garrison_dsl.templates.metal.runs import LANES, RUN

SIDE = 8
PADDING = 4  # so that the rows of a matrix start in different banks
LONGEST_BLOCK_K = 64


def shared_bytes(tiling: Tiling) -> int:
    return 4 * _shared_floats(tiling) + 16  # TileLang pads each array


def _shared_floats(tiling: Tiling) -> int:
    return max((tiling.block_m + tiling.block_n) * (tiling.block_k + PADDING), tiling.block_m * tiling.block_n)


def share_of_simdgroup(tiling: Tiling) -> tuple[int, int] | None:
    """Its matrices down and across, as square as can be; None if the tile cannot be shared evenly."""
    groups, down, across = tiling.threads // LANES, tiling.block_m // SIDE, tiling.block_n // SIDE
    grids = [(rows, groups // rows) for rows in range(1, groups + 1) if groups % rows == 0]
    shares = [(down // rows, across // columns) for rows, columns in grids if down % rows == across % columns == 0]
    return min(shares, key=sum, default=None)


def write(body: Body, plan: Scheduled, output: Elementwise) -> None:
    writer, tiling = _Gemm(body, plan.tiling), plan.tiling
    totals = [body.array(f"acc{number}", writer.outputs, "float32") for number in range(len(plan.gemms))]
    with tiles(body, plan) as tile:
        for gemm, total in zip(plan.gemms, totals):
            writer.sum(tile, gemm, total)
        with body.loop("i", writer.outputs, "unroll") as i:
            item, sums = i * tiling.threads + writer.thread, [Register(body.at(total, i)) for total in totals]
            tile.store(body, output, item // tiling.block_n, item % tiling.block_n, sums)


class _Gemm:
    def __init__(self, body: Body, tiling: Tiling) -> None:
        share = share_of_simdgroup(tiling)
        assert share
        self.body, self.tiling, (self.down, self.across) = body, tiling, share
        self.thread, self.pitch = Var("thread", tiling.threads - 1), tiling.block_k + PADDING
        self.outputs = tiling.block_m * tiling.block_n // tiling.threads
        group, groups_across = self.thread // LANES, tiling.block_n // SIDE // self.across
        self.first_row = group // groups_across * self.down * SIDE
        self.first_column = group % groups_across * self.across * SIDE
        self.memory = body.array("tiles", _shared_floats(tiling), "float32", "shared")
        self.rows, self.columns = self._matrices("row_matrices", self.down), self._matrices("column_matrix", 1)
        self.sums = self._matrices("partial_sums", self.down * self.across)

    def sum(self, tile: Tile, gemm: Gemm, total: str) -> None:
        body, block_k, depth = self.body, self.tiling.block_k, constant(gemm.axis.extent)
        body.clear(total, self.outputs)
        if not depth:
            return
        runs.choose_matrix(body, tile, gemm)
        # A matrix may add its products one after another. The error bound allows for an eighth of the sum that way.
        blocks, per_span = -(-depth // block_k), max(depth // 8, LONGEST_BLOCK_K) // block_k
        with body.loop("span", -(-blocks // per_span)) as span:
            with body.loop("i", self.down * self.across, "unroll") as i:
                body.line(f"T.make_filled_simdgroup_matrix({self.sums}, {body.text(i)}, T.float32(0))")
            with body.loop("turn", op("min", blocks - span * per_span, per_span)) as turn:
                self._decode(tile, gemm, body.let("k_block", span * per_span + turn, blocks - 1))
                body.do("sync_block")
                self._multiply()
                body.do("sync_block")
            self._collect(total)

    def _matrices(self, stem: str, count: int) -> str:
        name = self.body.fresh(stem)
        self.body.line(f'{name} = T.alloc_local(({count * SIDE * SIDE},), "float32", scope="metal.simdgroup")')
        return f"{name}.data"

    def _decode(self, tile: Tile, gemm: Gemm, k_block: Expr) -> None:
        body, tiling, per_line = self.body, self.tiling, self.tiling.block_k // RUN
        for of_rows, lines in ((True, tiling.block_m), (False, tiling.block_n)):
            with body.loop("trip", -(-lines * per_line // tiling.threads)) as trip:
                wanted = trip * tiling.threads + self.thread
                with body.when(op("<", wanted, lines * per_line)):
                    item = body.let("item", body.text(wanted), lines * per_line - 1)
                    self._decode_item(tile, gemm, k_block, item, of_rows)

    def _decode_item(self, tile: Tile, gemm: Gemm, k_block: Expr, item: Expr, of_rows: bool) -> None:
        """Neighbouring threads take neighbouring runs."""
        body, tiling, per_line = self.body, self.tiling, self.tiling.block_k // RUN

        def place(line: Expr, step: Expr) -> str:
            return body.at(self.memory, (line if of_rows else tiling.block_m + line) * self.pitch + step)

        line, first, run = item // per_line, item % per_line * RUN, k_block * per_line + item % per_line
        if of_rows:
            row = body.let("row", op("min", line, tile.rows - 1))
            runs.decode_row(body, tile, gemm, row, run, RUN, lambda i: place(line, first + i))
        elif runs.runs_along_columns(tile.plan, gemm):
            k, across = item // (tiling.block_n // RUN), item % (tiling.block_n // RUN)
            step = k_block * tiling.block_k + k
            runs.decode_across_columns(body, tile, gemm, across, step, lambda i: place(across * RUN + i, k))
        else:
            runs.decode_column(body, tile, gemm, line, run, RUN, lambda i: place(line, first + i))

    def _multiply(self) -> None:
        body = self.body
        with body.loop("k", self.tiling.block_k // SIDE, "unroll") as k:
            with body.loop("i", self.down, "unroll") as i:
                self._move("load", self.rows, i, self.first_row + i * SIDE, k * SIDE, self.pitch)
            with body.loop("j", self.across, "unroll") as j:
                line = self.tiling.block_m + self.first_column + j * SIDE
                self._move("load", self.columns, 0, line, k * SIDE, self.pitch, transposed=True)
                with body.loop("i", self.down, "unroll") as i:
                    sums, rows = f"{self.sums}, {body.text(i * self.across + j)}", f"{self.rows}, {body.text(i)}"
                    body.line(f"T.simdgroup_multiply_accumulate({sums}, {rows}, {self.columns}, 0, {sums})")

    def _collect(self, total: str) -> None:
        body = self.body
        with body.loop("i", self.down * self.across, "unroll") as i:
            row, column = self.first_row + i // self.across * SIDE, self.first_column + i % self.across * SIDE
            self._move("store", self.sums, i, row, column, self.tiling.block_n)
        body.do("sync_block")
        with body.loop("i", self.outputs, "unroll") as i:
            body.line(f"{body.at(total, i)} += {body.at(self.memory, i * self.tiling.threads + self.thread)}")
        body.do("sync_block")

    def _move(
        self,
        way: str,
        matrices: str,
        number: Expr | int,
        line: Expr,
        offset: Expr,
        pitch: int,
        transposed: bool = False,
    ) -> None:
        matrix = f"{matrices}, {number if isinstance(number, int) else self.body.text(number)}"
        corner = self.body.address(self.memory, line * pitch + offset)
        self.body.line(f"T.simdgroup_{way}({matrix}, {corner}, {pitch}, {SIDE}, {SIDE}, T.bool({transposed}))")
