"""What a template is traced in: the launch's parameters, and the bridge from a plan's expressions to TIR."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import Aggregate, Expr, Int, Segment, Size, substitute, walk
from garrison_dsl.ir.lowered import INT32_MAX, Axis, Guarded, Number, Pointer, Register, Slot, Var
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.plan.launch import Dialect, Program
from garrison_dsl.plan.resources import SharedMemory
from garrison_dsl.plan.stores import Store
from garrison_dsl.templates import intrinsics
from garrison_dsl.templates.compat import Buffer, PrimExpr, T, build, tirx
from garrison_dsl.templates.conversions import Conversions
from garrison_dsl.templates.declarations import Index, let, local, named
from garrison_dsl.templates.expressions import Translation

Places = Mapping[Any, Any]  # from a leaf, such as an axis, to an expression or a value of the program


@dataclass(frozen=True)
class Placed:
    """A shared buffer at the offset that the plan gives it."""

    offset: int
    bits: int  # of an element


class Scope:
    def __init__(self, program: Program, target: Target, dialect: Dialect) -> None:
        """Declares the parameters of the function that is being traced."""
        self.program, self.dialect, self.conversions = program, dialect, Conversions(target)
        self.is_dependent = target.has_dependent_launch
        self.tensors = {tensor.name: tensor for tensor in program.tensors}
        self.headers, self.definitions = [dialect.header], list[str]()
        self.placed: dict[Buffer, Placed] = {}
        self.moved: dict[str, PrimExpr] = {}  # the addresses of the tensors that a CTA has its own copy of
        self.fragments: list[Buffer] = []
        self.fuses_products = True  # with additions, wherever the program's flags allow it
        self._symbols: dict[Expr, PrimExpr] = {size: tirx.const(value, "int32") for size, value in program.constants}
        self._names: dict[PrimExpr, str] = {}
        scalars = {each.key: tirx.Var(each.name, each.dtype) for each in program.parameters if each.dtype != "tensor"}
        self.parameters: dict[str, Any] = dict(scalars)
        for each in program.parameters:
            if each.dtype == "tensor":
                shape = [self._extent(size) for size in each.shape] or [tirx.Var(f"{each.name}_words", "int32")]
                self.parameters[each.key] = T.Tensor(shape, intrinsics.tir_dtype(each.element))
            build.arg(each.name, self.parameters[each.key])

    @property
    def prelude(self) -> list[str]:
        """The lines that the kernel's source needs before it."""
        return [
            *(f'#include "{header}"' for header in self.headers),
            *dict.fromkeys(self.definitions),
            *self.conversions.source,
        ]

    def tensor(self, key: str) -> PrimExpr:
        return self.moved[key] if key in self.moved else self.parameters[key].data

    def size(self, size: Size) -> Index:
        value = self.value_of(size)
        return value.value if isinstance(value, tirx.IntImm) else value

    def shared(self, name: str, shape: tuple[int, ...], dtype: str) -> Buffer:
        """A shared buffer that TileLang places."""
        return named(name, T.alloc_shared(shape, dtype, scope=self.dialect.shared_scope))

    def sync(self) -> None:
        """A barrier for all the threads that run the template."""
        intrinsics.sync_block()

    def place(self, smem: SharedMemory) -> dict[str, Buffer]:
        """The plan's shared buffers, by name. They lie exactly where the plan's budget check assumed."""
        buffers = {}
        for each in smem.buffers:
            buffers[each.name] = named(each.name, T.alloc_shared(each.shape, intrinsics.tir_dtype(each.dtype)))
            self.placed[buffers[each.name]] = Placed(smem.offsets[each.name], each.bits)
        return buffers

    def fragment(self, name: str, registers: tuple[int, ...], dtype: str, bits: int) -> Buffer:
        """32-bit registers of a carrier. The last axis holds the values of one register."""
        buffer = local(name, (*registers, 32 // bits), dtype)
        self.fragments.append(buffer)
        return buffer

    def symbol(self, value: Any, high: int = INT32_MAX, low: int = 0) -> Expr:
        """A leaf that stands for a value of the program. An int32 must lie from `low` to `high`."""
        if isinstance(value, Expr):
            return value
        if isinstance(value, int | tirx.IntImm):
            return Int(int(value))
        # One value gets one name, so that expressions which are made apart can still share their parts.
        name, dtype = self._names.setdefault(value, f"${len(self._names)}"), str(value.dtype)
        leaf = Var(name, max(high, low), low) if dtype == "int32" else Register(name, dtype)  # pyrefly: ignore
        self._symbols[leaf] = value
        return leaf

    def below(self, value: Any, extent: Expr | int) -> Expr:
        """A leaf that stands for an index into this extent."""
        return self.symbol(value, min(extent if isinstance(extent, int) else interval(extent)[1], INT32_MAX + 1) - 1)

    def at(self, expr: Expr, places: Places) -> Expr:
        """The expression at these places, simplified."""
        leaves = {
            leaf: self.below(value, leaf.extent) if isinstance(leaf, Axis) else self.symbol(value)
            for leaf, value in places.items()
        }
        return simplify(substitute(expr, leaves))

    def evaluate(self, expr: Expr, dtype: str | None = None) -> PrimExpr:
        return self.evaluate_all([expr], dtype)[0]

    def evaluate_all(self, exprs: Iterable[Expr], dtype: str | None = None) -> list[PrimExpr]:
        """What several of the expressions need is computed once."""
        roots = list(map(simplify, exprs))
        translation = Translation(self, roots)
        return [translation.value(root, dtype) for root in roots]

    def count(self, expr: Expr) -> PrimExpr:
        """A number of rows or tiles. The launch has checked that it and all its parts fit int32."""
        root = simplify(expr)
        return Translation(self, [root], counts=True).value(root, "int32")

    def index(self, expr: Expr) -> Index:
        """A count, as a plain number if it is fixed."""
        root = simplify(expr)
        return root.value if isinstance(root, Int) else self.count(root)

    def holds(self, condition: Expr) -> PrimExpr:
        root = simplify(condition)
        return Translation(self, [root]).condition(root)

    def prefetch(self, exprs: Sequence[Expr], varying: set[str]) -> dict[Expr, Expr]:
        """Issue now the reads that do not vary with these indices. Each is mapped to a leaf for its result."""
        reads, seen, waiting = [], set(exprs), list(dict.fromkeys(exprs))[::-1]
        while waiting:
            expr = waiting.pop()
            if isinstance(expr, Slot | Segment | Guarded | Aggregate) and not expr.indices & varying:
                reads.append(expr)
            elif not isinstance(expr, Guarded | Aggregate):
                waiting += [child for child in dict.fromkeys(reversed(expr.children)) if child not in seen]
                seen.update(expr.children)
        ranges = (interval(read)[::-1] if read.integer else () for read in reads)
        values = (let("fetched", value) for value in self.evaluate_all(reads))
        return {read: self.symbol(value, *ends) for read, value, ends in zip(reads, values, ranges)}

    def store(self, stores: Sequence[Store]) -> None:
        parts = [[simplify(part) for part in (store.index, store.word, *store.more_words)] for store in stores]
        translation = Translation(self, [part for own in parts for part in own])
        if self._are_read(stores, parts):  # an update in place makes all of its loads before its first store
            for own in parts:
                translation.value(own[1])
        for store, own in zip(stores, parts):
            if store.more_words:
                instruction = intrinsics.st_global_vector[1 + len(store.more_words)]
            else:
                instruction = intrinsics.red_or_b8 if store.shares_byte else intrinsics.st_global[store.bits]
            instruction(self.tensor(store.key), *map(translation.value, own))

    def _are_read(self, stores: Sequence[Store], parts: Sequence[Sequence[Expr]]) -> bool:
        keys = {store.key for store in stores}
        reads = (each for each in walk(*(part for own in parts for part in own)) if isinstance(each, Slot))
        return len(stores) > 1 and any(each.tensor in keys for each in reads)

    def value_of(self, leaf: Expr) -> PrimExpr:
        match leaf:
            case Size(key) | Number(key) if leaf not in self._symbols:
                return self.parameters[key]
            case Pointer(key):
                return self.tensor(key)
        return self._symbols[leaf]

    def prints_exactly(self, value: float) -> bool:
        return value == 0 or (self.dialect.prints_floats_exactly and 2.0**-126 <= abs(value) <= 3.4e38)

    def _extent(self, size: Expr) -> Index:
        """A shape is only shown, so it is computed without naming any part of it."""
        if isinstance(size, Int | Size):
            return max(size.value, 1) if isinstance(size, Int) else self.value_of(size)
        operations = {"+": tirx.add, "-": tirx.subtract, "*": tirx.multiply, "//": tirx.floordiv, "%": tirx.floormod}
        operations.update(cdiv=tirx.ceildiv, min=tirx.min, max=tirx.max, clamp=T.clamp)
        operands = (each.value if isinstance(each, Int) else self._extent(each) for each in size.children)
        return operations[size.name](*operands)  # pyrefly: ignore[missing-attribute]
