"""How either operand of a GEMM gets from memory to the instruction that multiplies it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from garrison_dsl.hardware.instructions import Carrier
from garrison_dsl.ir.expr import Expr, Int
from garrison_dsl.ir.lowered import Within
from garrison_dsl.ir.types import E2M1
from garrison_dsl.plan.packing import Packing, Recipe

Copy = Literal["TMA", "bulk copy", "cp.async", "plain loads"]
# Where the instruction finds the operand: in the pipeline's stage, in registers, or in a decoded tile.
Route = Literal["from shared memory", "through registers", "through registers to shared memory"]

CHUNK_BYTES = 16  # the unit of cp.async, of an ldmatrix row and of the swizzle
SWIZZLE_BYTES = 128  # A lies in boxes this wide, and each row's chunks are permuted by the row's number
FP4_UNPACKED = "float4_e2m1_unpacked"  # FP4 with a byte of room for each value


@dataclass(frozen=True)
class Stored:
    """Each row is a dense, aligned run of the carrier in the tensor `key`."""

    key: str
    start: Expr  # of a row, in elements
    present: Expr  # a row reads as zeros where this is 0
    length: int
    pitch: int | None  # set if the rows are evenly spaced, as TMA needs


@dataclass(frozen=True)
class Computed:
    """Each element is computed from wherever its bits lie."""

    value: Expr


@dataclass(frozen=True)
class Prepared:
    """`prepare` packs the operand. The `unpack` pass derives its recipe, and `pack` its layout."""

    unit: float  # the values travel divided by this
    recipe: Recipe | None = None
    packing: Packing | None = None


@dataclass(frozen=True)
class RowScales:
    """One word for each row and group along K: a float32 to promote by, or the codes of block scales."""

    word: Expr
    group_size: int
    dtype: str
    in_tensor_memory: bool = False  # tcgen05.cp reads them, in chunks of 128 rows


@dataclass(frozen=True)
class OperandPlan:
    origin: Stored | Computed | Prepared
    dtype: str  # the semantic type: what the spec's tensors hold
    copy: Copy
    carrier: Carrier
    bits: int  # the room that a value of the carrier takes
    route: Route
    scales: RowScales | None = None

    @property
    def mma_dtype(self) -> str:
        return FP4_UNPACKED if self.carrier == E2M1 and self.bits == 8 else str(self.carrier)

    @property
    def smem_dtype(self) -> str:
        """A packed tile's bits are permuted, so its bytes have no element type."""
        return "uint8" if isinstance(self.origin, Prepared) else self.mma_dtype

    @property
    def chunk_values(self) -> int:
        return CHUNK_BYTES * 8 // self.bits

    @property
    def smem_bits(self) -> int:
        """The bits from one value to the next in a chunk. Unpacked FP4 fills a chunk's first half, as TMA has it."""
        return 4 if self.carrier == E2M1 else self.bits

    @property
    def recipe(self) -> Recipe:
        assert isinstance(self.origin, Prepared) and self.origin.recipe
        return self.origin.recipe

    @property
    def packing(self) -> Packing:
        assert isinstance(self.origin, Prepared) and self.origin.packing
        return self.origin.packing

    @property
    def value(self) -> Expr:
        assert isinstance(self.origin, Computed)
        return self.origin.value

    def __str__(self) -> str:
        match self.origin:
            case Stored(key):
                origin = f"as stored in {key}"
            case Computed():
                origin = "decoded element by element"
            case Prepared():
                origin = "prepared"
        return f"{self.dtype}, {origin}, by {self.copy}, {self.route}, as {self.mma_dtype}"


@dataclass(frozen=True)
class Matrices:
    """How a row of A finds its matrix of B."""

    kind: Literal["flat", "batched", "ragged", "gathered"]
    selectors: tuple[Within, ...] = ()
    batch_axes: int = 0  # batched: this many leading axes pick the matrix
    segments: int = 0  # ragged

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(selector.size.value for selector in self.selectors if isinstance(selector.size, Int))

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    @property
    def groups(self) -> int:
        """The groups of a grouped GEMM: one for each matrix, and one at each end for rows that have none."""
        return {"ragged": self.segments + 2, "gathered": self.count + 2}.get(self.kind, 0)
