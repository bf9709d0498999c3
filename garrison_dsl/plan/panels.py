"""Prepared weights on the CPU and on Metal, where each lane of a vector, or each thread, owns one column.

B is cut into panels of 32 columns, and a panel into packed tiles of one K tile each. A tile holds four runs of 32
codes for each column, and then the group fields. All that one column needs lies in 32-bit words of its own, and
neighbouring columns' words are neighbours, so that one load fills a vector and no sum crosses lanes.

    packed tile:  | run 0: word 0 of 32 columns, word 1, ... | run 1 | run 2 | run 3 | group field 0 | ...

A code's bits are dealt into planes of 8, 4, 2 or 1. Byte j of a word belongs to positions j, j + 4, ... along K, so
a shift and a mask give a quad: four neighbouring codes, a byte each.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from garrison_dsl.hardware.vectors import Dot, VectorSet
from garrison_dsl.ir.expr import Expr, constant
from garrison_dsl.ir.lowered import Axis, Register, Within
from garrison_dsl.ir.types import ElementType
from garrison_dsl.plan.packing import K_TILE, Coordinates
from garrison_dsl.plan.tiling import Tiling

PANEL, RUN, QUAD = 32, 32, 4
SMALLEST_GROUP = 16  # shorter groups would make a chain of additions longer than the error bound allows
MOST_TABLE_BITS = 4  # a byte shuffle picks among 16 entries
MOST_GEMV_BLOCK_M = 4
CONVERTED_A = "$converted_a"


class Plane(NamedTuple):
    """`width` bits of each code, from bit `first` up. They fill `width` of a run's words, from word `first` on."""

    width: int
    first: int

    def place(self, quad: Any) -> tuple[Any, Any]:
        """The word of a run that holds a quad, and the quad's first bit in each of its bytes."""
        return quad // (8 // self.width) + self.first, quad % (8 // self.width) * self.width


def planes_of(bits: int) -> tuple[Plane, ...]:
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return tuple(Plane(width, sum(widths[:at])) for at, width in enumerate(widths))


@dataclass(frozen=True)
class PanelField:
    """One stored value for each column and each `group_size` positions along K."""

    code: Expr
    type: ElementType
    group_size: int

    @property
    def bits(self) -> int:
        """Narrow values share a byte, and are padded only if a K tile has too few to fill one."""
        return max(self.type.bits, 8 * self.group_size // K_TILE)

    @property
    def entry_bits(self) -> int:
        """Of a lane's load."""
        return max(self.bits, 8)

    @property
    def in_an_entry(self) -> int:
        """How many groups' values a lane's load holds."""
        return self.entry_bits // self.bits


@dataclass(frozen=True)
class PanelRecipe:
    """An element is `(register - zero) * scale + offset`. Each is written in operations that act on every lane."""

    kind: str
    coordinates: Coordinates
    code: Expr  # what is stored for an element
    bits: int
    group_fields: tuple[PanelField, ...]
    registers: tuple[Expr, ...]  # of one run, from its words and fields: floats, or each dot product's integers
    largest: int  # of those integers
    zero: Expr | None  # these three are floats, in terms of `field_value`
    scale: Expr | None
    offset: Expr | None
    table: tuple[int, ...]  # the 16 bytes or floats' bits that `lane_look_up` reads
    gathered: tuple[int, ...]  # the words that `lane_gather` reads
    code_faults: Expr  # of one element
    group_faults: Expr  # of the smallest group
    cost: float  # in operations for each element


@dataclass(frozen=True)
class PanelPacking:
    key: str
    coordinates: Coordinates
    load_words: tuple[int, ...]  # a lane reads the words of a run in loads of these many words
    field_offsets: tuple[int, ...]
    packed_tile_bytes: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """The matrices, the panels of each, and the packed tiles of each panel."""
        axes = self.coordinates
        return constant(axes.matrices), -(-constant(axes.row.extent) // PANEL), -(-constant(axes.k.extent) // K_TILE)

    def word_offset(self, run: Any, column: Any, word: int) -> Any:
        """The byte of a packed tile where a column's word lies, in integers of any kind."""
        first = 0
        for count in self.load_words:
            if word < first + count:
                return ((run * sum(self.load_words) + first) * PANEL + column * count + (word - first)) * 4
            first += count
        raise AssertionError(f"no word {word}")

    def field_offset(self, number: int, field: PanelField, group: Any, column: Any) -> Any:
        return (group // field.in_an_entry * PANEL + column) * (field.entry_bits // 8) + self.field_offsets[number]


@dataclass(frozen=True)
class Panels:
    """What `select` decides for a kernel whose B lies in panels. `unpack` and `pack` add the last two."""

    vectors: VectorSet
    gemv_dot: Dot
    gemm_dot: Dot  # it may be a 16-bit one, to which B is rounded after it has been decoded in float32
    a_value: Expr  # in the carrier
    a_scale: Expr | None
    group_size: int  # the products that share all scales and zero points
    selectors: tuple[Within, ...]
    epilogue: Expr
    transposed: bool  # the sum runs across the panels, as in an input gradient
    stored_column: Expr  # where a column goes, which act-order may have moved
    recipes: tuple[PanelRecipe, ...] = ()
    packings: tuple[PanelPacking, ...] = ()

    def dot_of(self, tiling: Tiling) -> Dot:
        return self.gemv_dot if tiling.block_m <= MOST_GEMV_BLOCK_M else self.gemm_dot

    def records_of(self, tiling: Tiling) -> Records:
        """A's sums let an offset, or a zero point beside integers, be applied once for a whole group."""
        dot, has_offset = self.dot_of(tiling), any(each.offset is not None for each in self.recipes)
        return Records(dot, self.group_size, dot.sums_integers or (has_offset and tiling.block_m <= MOST_GEMV_BLOCK_M))


@dataclass(frozen=True)
class Records:
    """A as the CPU's first launch leaves it: for each K tile, a record for each row.

    A record holds the row's values in the carrier. Each group's scale and sum may follow, in float32.
    """

    dot: Dot
    group_size: int
    has_sums: bool

    @property
    def value_bytes(self) -> int:
        return K_TILE * self.dot.a_type.bits // 8

    @property
    def bytes(self) -> int:
        return self.scale_offset(K_TILE // self.group_size) if self.has_sums else self.value_bytes

    def scale_offset(self, group: Any) -> Any:
        return group * 8 + self.value_bytes

    def sum_offset(self, group: Any) -> Any:
        return self.scale_offset(group) + 4


@dataclass(frozen=True)
class RecordStage:
    """Converts one row of A in each CTA."""

    template: ClassVar[str] = "cpu.records"
    threads: ClassVar[int] = 1

    rows: tuple[Axis, ...]
    k: Axis
    value: Expr
    scale: Expr
    records: Records


@dataclass(frozen=True)
class PanelPackStage:
    """Writes one packed tile in each CTA, and reports what its values allow."""

    template: ClassVar[str] = "panel_packer"

    coordinates: Coordinates
    code: Expr
    group_fields: tuple[PanelField, ...]
    code_faults: Expr
    group_faults: Expr
    packing: PanelPacking
    threads: int


def register_block(vectors: VectorSet, dot: Dot) -> tuple[int, int]:
    """The rows and the vectors of columns whose sums the CPU's GEMM keeps in registers.

    Integers leave more registers free, for their products and their promotion.
    """
    width = 4 if vectors.lanes == 4 and vectors.registers >= 32 else 2
    sums = vectors.registers // 2 if dot.sums_integers else vectors.registers - width - 2
    return min(sums // width, 8), width


def run_word(index: int) -> Register:
    return Register(f"words[{index}]", "uint32")


def field_value(index: int, field: PanelField, position: int = 0) -> Register:
    """At a position of a run. A float of 16 or 32 bits is converted as it is loaded, and any other code is widened."""
    later = position // field.group_size
    return Register(f"field{index}" + f"[{later}]" * bool(later), "float32" if field.bits > 8 else "uint32")
