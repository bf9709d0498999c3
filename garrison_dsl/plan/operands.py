"""How either operand of a GEMM gets from memory to the instruction that multiplies it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from garrison_dsl.hardware.instructions import Carrier, Instruction
from garrison_dsl.ir.expr import Expr
from garrison_dsl.ir.lowered import INT32_MAX, Axis, Within
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.text import show
from garrison_dsl.ir.types import E2M1
from garrison_dsl.plan.packing import K_TILE, Packing, Recipe

Copy = Literal["TMA", "bulk copy", "cp.async", "plain loads"]
# Where the instruction finds the operand: in the pipeline's stage, in registers, or in a decoded tile.
Route = Literal["from shared memory", "through registers", "through registers to shared memory"]

CHUNK_BYTES = 16  # the unit of cp.async, of an ldmatrix row and of the swizzle
SWIZZLE_BYTES = 128  # A lies in boxes this wide, and each row's chunks are permuted by the row's number
MOST_BOX_LINES = 256  # the driver refuses a tensor map with taller boxes
FP4_UNPACKED = "float4_e2m1_unpacked"  # FP4 with a byte of room for each value


@dataclass(frozen=True)
class Stored:
    """Each row is a dense, aligned run of the carrier in the tensor `key`."""

    key: str
    start: Expr  # of a row, in elements
    present: Expr  # a row reads as zeros where this is 0
    length: Expr
    pitch: Expr | None  # set if the rows are evenly spaced, as TMA needs
    is_shared: bool = False  # every batch reads the same rows, as in a sum over a segment


@dataclass(frozen=True)
class StoredWords:
    """Scales that lie in the tensor `key` as the 32-bit words that the kernel wants, so that cp.async can copy them."""

    key: str
    start: Expr  # of a row, in words
    offset: Expr  # from there to the word for a position along K
    present: Expr  # a row's words are zero where this is 0


@dataclass(frozen=True)
class Boxes:
    """A tile that is copied as it is stored: boxes of swizzled lines, one box after another."""

    count: int
    lines: int
    line_bytes: int

    @property
    def bytes(self) -> int:
        return self.count * self.lines * self.line_bytes


@dataclass(frozen=True)
class StoredMatrix:
    """The codes lie in the tensor `key` as a matrix of bytes, from which boxes can be cut.

    If it is K-major, each line is one of the operand's rows. If it is MN-major, a line has one word of each row.
    """

    key: str
    lines: Expr
    line_bytes: Expr
    first_line: Expr  # where the operand starts; for B, in its recipe's coordinates
    first_byte: Expr
    bits: int  # of a code
    word_bits: int = 0  # if it is MN-major
    high_first: bool = False  # of a byte's two codes
    recipe: Recipe | None = None  # B has one
    unpacked_from: Prepared | None = None  # set if a first launch of each call decodes packed tiles into the matrix
    padded: bool = False  # each 16 codes of FP4 are copied to the first half of a chunk, for ldmatrix to spread out
    scale_words: StoredWords | None = None  # those of the recipe's one group field

    def boxes(self, rows: int, depth: int) -> Boxes:
        if self.word_bits:
            per_box = SWIZZLE_BYTES * 8 // self.word_bits
            return Boxes(rows // per_box, depth * self.bits // self.word_bits, SWIZZLE_BYTES)
        row_bytes = depth if self.padded else depth * self.bits // 8
        return Boxes(-(-row_bytes // SWIZZLE_BYTES), rows, min(row_bytes, SWIZZLE_BYTES))


@dataclass(frozen=True)
class Computed:
    """Each element is computed from wherever its bits lie."""

    value: Expr
    how: str = "decoded element by element"


@dataclass(frozen=True)
class Prepared:
    """The operand is packed. The `unpack` pass derives its recipe, and `pack` its layout."""

    unit: float  # the values travel divided by this
    on_each_call: bool  # otherwise `prepare` packs it once
    recipe: Recipe | None = None
    packing: Packing | None = None


@dataclass(frozen=True)
class RowScales:
    """One word for each row and group along K: a float32 to promote by, or the codes of block scales."""

    word: Expr
    group_size: int
    dtype: str
    in_tensor_memory: bool = False  # tcgen05.cp reads them, in chunks of 128 rows
    stored: StoredWords | None = None


@dataclass(frozen=True)
class OperandPlan:
    origin: Stored | StoredMatrix | Computed | Prepared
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
        """Codes that are still to be decoded have no element type."""
        is_decoded = isinstance(self.origin, Prepared | StoredMatrix) and self.route != "from shared memory"
        return "uint8" if is_decoded and not self.is_padded else self.mma_dtype

    @property
    def chunk_values(self) -> int:
        return CHUNK_BYTES * 8 // self.bits

    @property
    def line_bytes(self) -> int:
        """Of a box in shared memory. A K tile of packed FP4 fills only half of the widest swizzle."""
        return min(K_TILE * self.bits // 8, SWIZZLE_BYTES)

    @property
    def is_checked(self) -> bool:
        """Whether `prepare` has seen its values."""
        return isinstance(self.origin, Prepared) and not self.origin.on_each_call

    @property
    def chunk_bytes(self) -> int:
        """What a chunk's values take in global memory. Unpacked FP4 fills a chunk's first half, as TMA has it."""
        return CHUNK_BYTES // 2 if self.mma_dtype == FP4_UNPACKED else CHUNK_BYTES

    @property
    def recipe(self) -> Recipe:
        assert isinstance(self.origin, Prepared | StoredMatrix) and self.origin.recipe
        return self.origin.recipe

    @property
    def recipe_of_codes(self) -> Recipe:
        """Where a first launch decodes B, its recipe and not the GEMM's."""
        packed = self.origin.unpacked_from if isinstance(self.origin, StoredMatrix) else None
        return packed.recipe if packed and packed.recipe else self.recipe

    @property
    def packing(self) -> Packing:
        assert isinstance(self.origin, Prepared) and self.origin.packing
        return self.origin.packing

    @property
    def tile_bytes(self) -> int:
        """What 64 rows of B take for one K tile."""
        return self.recipe.code_bytes + self.recipe.field_bytes

    @property
    def is_padded(self) -> bool:
        return isinstance(self.origin, StoredMatrix) and self.origin.padded

    @property
    def scale_words(self) -> StoredWords | None:
        return self.origin.scale_words if isinstance(self.origin, StoredMatrix) else None

    @property
    def is_mn_major(self) -> bool:
        return isinstance(self.origin, StoredMatrix) and self.origin.word_bits > 0

    @property
    def value(self) -> Expr:
        assert isinstance(self.origin, Computed)
        return self.origin.value

    def __str__(self) -> str:
        match self.origin:
            case StoredMatrix(unpacked_from=Prepared()):
                origin = "prepared, and decoded by a first launch"
            case Stored(key) | StoredMatrix(key):
                origin = f"as stored in {key}" + (", MN-major" if self.is_mn_major else "")
            case Computed(how=how):
                origin = how
            case Prepared(on_each_call=on_each_call):
                origin = "packed on each call" if on_each_call else "prepared"
        return f"{self.dtype}, {origin}, by {self.copy}, {self.route}, as {self.mma_dtype}"


@dataclass(frozen=True)
class Span:
    """A sum runs only from `begin` to `end`, which depend on one of the output's outer axes."""

    axis: Axis
    begin: Expr
    end: Expr


@dataclass(frozen=True)
class SideSum:
    """A sum whose A is not the main loop's, such as a low-rank term. It is multiplied after that loop, by mma.sync."""

    k: Axis
    a: Expr
    b: Expr
    instruction: Instruction

    def __str__(self) -> str:
        where = f"after the main loop, from global memory, by {self.instruction.opcode()}"
        return f"sum over {self.k.name} < {show(self.k.extent)}: {where}"


@dataclass(frozen=True)
class Matrices:
    """How a row of A finds its matrix of B."""

    kind: Literal["flat", "batched", "ragged", "gathered"]
    selectors: tuple[Within, ...] = ()
    batch_axes: int = 0  # batched: this many leading axes pick the matrix
    segments: int = 0  # ragged

    @property
    def count(self) -> int:
        """How many matrices there are. Only a batch's number can be left to run time, and then this is a bound."""
        return min(math.prod(interval(selector.size)[1] for selector in self.selectors), INT32_MAX)

    @property
    def groups(self) -> int:
        """The groups of a grouped GEMM: one for each matrix, and one at each end for rows that have none."""
        return {"ragged": self.segments + 2, "gathered": self.count + 2}.get(self.kind, 0)
