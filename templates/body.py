"""Statements and expressions of a program. A value that is needed twice in a scope is computed once."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Generator, Mapping
from contextlib import contextmanager

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.addresses import locate
from garrison_dsl.ir.expr import COMPARISONS, Bitcast, Expr, Int, Op, Real, Round, Segment, Size, lift, op, walk
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import INT32_MAX, Call, Code, Guarded, Number, Pointer, Register, Slot, Var, Within, real
from garrison_dsl.ir.program import Program
from garrison_dsl.ir.ranges import interval
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.templates.conversions import Conversions, float_bits, stored_code
from garrison_dsl.templates.writer import Writer

Typed = tuple[str, str]  # text and dtype
_LONGEST_TEXT = 90
_REAL_COMPARISONS = {"<": "less", "<=": "at_most", "==": "equal", "!=": "differ", ">": "less", ">=": "at_most"}


class Body(Writer):
    def __init__(self, name: str, target: Target, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(name, target, tensors)
        self.conversions = Conversions(target)
        self._known: ChainMap[Expr, Typed] = ChainMap()
        self._reused: set[Expr] = set()
        self._counting = False

    @contextmanager
    def block(self, header: str) -> Generator[None]:
        self._known = self._known.new_child()
        with super().block(header):
            yield
        self._known = self._known.parents

    def finish(self, blocks: Expr, threads: int, fuses_multiply_add: bool = True) -> Program:
        self.prelude += self.conversions.source
        return super().finish(blocks, threads, fuses_multiply_add)

    @contextmanager
    def when(self, condition: Expr) -> Generator[None]:
        condition = simplify(condition)
        if condition == Int(1):
            yield
        else:
            with self.block(f"if {self.condition(condition)}"):
                yield

    @contextmanager
    def loop(self, stem: str, count: Expr | int, kind: str = "serial") -> Generator[Expr]:
        count = simplify(lift(count))
        if count == Int(1):
            yield Int(0)
        else:
            name = self.fresh(stem)
            with self.block(f"for {name} in T.{kind}({self.text(count)})"):
                yield Var(name, max(interval(count)[1] - 1, 0))

    def let(self, stem: str, value: Expr | str, high: int = INT32_MAX, low: int = 0) -> Expr:
        """A name for an int32, within the tighter of its own range and the one given."""
        if isinstance(value, Expr):
            value = simplify(value)
            if isinstance(value, Int | Var):
                return value
            low, high = max(low, interval(value)[0]), min(high, interval(value)[1])
            value = self._stored(value, "int32")
        name = self.fresh(stem)
        self.line(f"{name} = {value}")
        return Var(name, max(high, low), low)

    def variable(self, stem: str, initial: Expr | int | float, dtype: str = "int32") -> str:
        """A name that can be assigned to. Take its value with `let`."""
        name, text = self.fresh(stem), self._stored(lift(initial), dtype)
        self.line(f'{name} = T.alloc_var("{dtype}")')
        self.line(f"{name} = {text}")
        return name

    def array(self, stem: str, length: int, dtype: str, scope: str = "local") -> str:
        name = self.fresh(stem)
        # On Metal, the default scope would give an array of bytes, with no alignment.
        static = ', scope="shared"' * (scope == "shared" and self.target.backend == "metal")
        self.line(f'{name} = T.alloc_{scope}(({length},), "{dtype}"{static})')
        return name

    def clear(self, array: str, length: int) -> None:
        with self.loop("j", length, "unroll") as j:
            self.line(f"{self.at(array, j)} = 0")

    def at(self, array: str, index: Expr | int) -> str:
        return f"{array}[{self.text(lift(index))}]"

    def address(self, array: str, index: Expr | int = 0, access: str = "rw") -> str:
        return f'T.access_ptr({self.at(array, index)}, "{access}")'

    def assign(self, place: str, value: Expr | int | float, dtype: str = "int32") -> None:
        self.line(f"{place} = {self._stored(lift(value), dtype)}")

    def call(self, name: str, *args: Expr | int | str, dtype: str = "handle") -> str:
        texts = (arg if isinstance(arg, str) else self._argument(simplify(lift(arg))) for arg in args)
        return f"{self.function(name, dtype)}({', '.join(texts)})"

    def do(self, name: str, *args: Expr | int | str) -> None:
        self.line(self.call(name, *args))

    def share(self, *roots: Expr) -> None:
        """Give a name, when it is first written, to whatever these expressions use more than once."""
        uses = Counter(child for expr in walk(*roots) for child in expr.children)
        self._reused.update(expr for expr, count in uses.items() if count > 1)

    def hoist(self, root: Expr, varying: frozenset[str] | set[str]) -> None:
        """Compute now the parts of an expression that do not vary with these indices."""
        if not root.indices & varying:
            self._reused.add(root)
            self._typed(root)
        elif not isinstance(root, Guarded):
            for child in root.children:
                self.hoist(child, varying)

    def text(self, expr: Expr, dtype: str | None = None) -> str:
        expr = simplify(expr)
        self.share(expr)
        return self._as(expr, dtype) if dtype else self._typed(expr)[0]

    def condition(self, expr: Expr) -> str:
        match expr:
            case Op(name, (a, b)) if name in COMPARISONS and a.integer and b.integer:
                dtype = self._integer_dtype(a, b)
                return f"({self._as(a, dtype)} {name} {self._as(b, dtype)})"
            case Op("*", (a, b)) if expr.integer:
                return f"T.And({self.condition(a)}, {self.condition(b)})"
            case Int(value):
                return f"T.bool({bool(value)})"
        return self.condition(op("!=", expr if expr.integer else op("!=", expr, 0.0), 0))

    def _stored(self, expr: Expr, dtype: str) -> str:
        """A template's own counts and positions fit int32 all the way, though their ranges may not show it."""
        self._counting = dtype == "int32" and all(isinstance(each, Op | Int | Var | Size) for each in walk(expr))
        text = self.text(expr, dtype)
        self._counting = False
        return text

    def _integer_dtype(self, *exprs: Expr) -> str:
        ends = (end for expr in exprs if isinstance(expr, Int) or not self._counting for end in interval(expr))
        return "int32" if all(abs(end) <= INT32_MAX for end in ends) else "int64"

    def _as(self, expr: Expr, dtype: str) -> str:
        if isinstance(expr, Int):
            if dtype == "float32":
                return self._as(Real(float(expr.value)), dtype)
            plain = dtype == "int32"
            return (str(expr.value) if expr.value >= 0 else f"({expr.value})") if plain else f"T.{dtype}({expr.value})"
        text, actual = self._typed(expr)
        return text if actual == dtype else f'T.cast({text}, "{dtype}")'

    def _argument(self, expr: Expr) -> str:
        if isinstance(expr, Int) and 0xFFF < expr.value < 1 << 32:
            return f"T.uint32({expr.value:#x})" if expr.value > INT32_MAX else f"{expr.value:#x}"
        return self._typed(expr)[0]

    def _typed(self, expr: Expr) -> Typed:
        if expr in self._known:
            return self._known[expr]
        text, dtype = self._translate(expr)
        is_load = isinstance(expr, Call) and expr.name.startswith("load")
        if expr.children and not text.isidentifier() and (is_load or expr in self._reused or len(text) > _LONGEST_TEXT):
            name = self.fresh("v")
            self.line(f"{name} = {text}")
            text = name
        if text.isidentifier():
            self._known[expr] = text, dtype
        return text, dtype

    def _lowered(self, expr: Expr) -> Typed:
        self.share(expr)
        return self._typed(expr)

    def _translate(self, expr: Expr) -> Typed:
        match expr:
            case Int():
                return self._as(expr, self._integer_dtype(expr)), self._integer_dtype(expr)
            case Real(value) if self._prints_exactly(value):
                return f"T.float32({value!r})", "float32"
            case Real(value):
                return self._typed(real("as_float", float_bits(value)))
            case Var(text):
                return text, "int32"
            case Size(name):
                return self.parameter(name), "int32"
            case Register(text, dtype):
                return text, dtype
            case Number(name, dtype):
                return self.parameter(name, dtype), dtype
            case Pointer(key):
                return self.pointer(key), "handle"
            case Call(name, args, dtype):
                return f"{self.function(name, dtype)}({', '.join(map(self._argument, args))})", dtype
            case Within(value):
                return self._as(value, self._integer_dtype(expr)), self._integer_dtype(expr)
            case Slot(type=element):
                return self._lowered(self.conversions.value_of(element, Code(expr, element)))
            case Code(Slot(tensor, type=element) as slot, wanted) if element == wanted:
                return self._lowered(stored_code(locate(self.tensors[tensor], slot)))
            case Code(value, element):
                return self._lowered(self.conversions.code_of(element, value))
            case Round(element, value):
                self._reused.add(Code(value, element))
                return self._lowered(self.conversions.value_of(element, Code(value, element)))
            case Bitcast(element, code):
                return self._lowered(self.conversions.value_of(element, code))
            case Guarded(condition, value):
                dtype = self._integer_dtype(expr) if expr.integer else "float32"
                name = self.variable("guarded", 0, dtype)
                with self.block(f"if {self.condition(condition)}"):
                    self.line(f"{name} = {self._as(value, dtype)}")
                return name, dtype
            case Segment():
                return self._segment(expr)
            case Op("where", (condition, a, b)):
                dtype = self._integer_dtype(a, b) if expr.integer else "float32"
                return f"T.Select({self.condition(condition)}, {self._as(a, dtype)}, {self._as(b, dtype)})", dtype
            case Op(_, args) if expr.integer and all(arg.integer for arg in args):
                return self._integer_operation(expr)
            case Op():
                return self._real_operation(expr)
        raise AssertionError(f"cannot write {expr}")

    def _prints_exactly(self, value: float) -> bool:
        """TileLang gives a literal of C or Metal seven digits, even one that it has folded from two shorter ones."""
        return value == 0 or (self.target.backend == "cuda" and 2.0**-126 <= abs(value) <= 3.4e38)

    def _integer_operation(self, expr: Op) -> Typed:
        name, args = expr.name, expr.args
        if name in COMPARISONS:
            return f'T.cast({self.condition(expr)}, "int32")', "int32"
        if name == "exponent":
            return self._real_operation(expr)
        if (simpler := _in_simpler_terms(expr)) is not None:
            return self._lowered(simpler)
        dtype = self._integer_dtype(expr, *args)
        a, b = (self._as(arg, dtype) for arg in args)
        divisor = args[1].value if isinstance(args[1], Int) else 0
        if name in ("//", "%") and divisor.bit_count() == 1:
            operand = self._as(Int(divisor.bit_length() - 1 if name == "//" else divisor - 1), dtype)
            return f"({a} {'>>' if name == '//' else '&'} {operand})", dtype
        if name in ("//", "%") and interval(args[0])[0] >= 0:
            return f"T.{'truncdiv' if name == '//' else 'truncmod'}({a}, {b})", dtype
        return f"T.{name}({a}, {b})" if name in ("min", "max") else f"({a} {name} {b})", dtype

    def _real_operation(self, expr: Op) -> Typed:
        name = expr.name
        if name == "exp2" and expr.args[0].integer:
            return self._typed(real("exp2_integer", expr.args[0]))
        if name == "*" and Real(1.0) in expr.args:
            return self._as(expr.args[expr.args[0] == Real(1.0)], "float32"), "float32"
        args = [self._as(arg, "float32") for arg in expr.args]
        if name in ("+", "-", "*"):
            return f"({args[0]} {name} {args[1]})", "float32"
        # TileLang would rewrite comparisons and quotients in ways that hold for real numbers only.
        dtype = "int32" if expr.integer else "float32"
        function = self.function("divide" if name == "/" else _REAL_COMPARISONS.get(name, name), dtype)
        return f"{function}({', '.join(reversed(args) if name in ('>', '>=') else args)})", dtype

    def _segment(self, segment: Segment) -> Typed:
        offsets = self.tensors[segment.offsets]
        (length,), element = offsets.shape, offsets.format.paths[""].field.type
        low, high = self.variable("low", 0), self.variable("high", length)
        with self.block(f"while {low} < {high}"):
            middle = self.let("middle", f"{low} + (({high} - {low}) >> 1)")
            with self.block(
                f"if {self.condition(op('<=', Slot(offsets.name, '', element, (middle,)), segment.position))}"
            ):
                self.assign(low, middle + 1)
            with self.block("else"):
                self.assign(high, middle)
        passed = self.let("passed", low)
        return self._lowered(op("where", op("<", passed, length), passed - 1, -1))


def _in_simpler_terms(expr: Op) -> Expr | None:
    match expr.name, expr.args:
        case "neg", (a,):
            return Op("-", (Int(0), a))
        case "abs", (a,):
            return op("max", a, Op("-", (Int(0), a)))
        case "relu", (a,):
            return op("max", a, 0)
        case "clamp", (a, low, high):
            return op("min", op("max", a, low), high)
        case "cdiv", (a, b):
            return (a + (b - 1)) // b
        case "extract", (a, Int(first), Int(count)):
            shifted = a // (1 << min(first, 62))
            return shifted % (1 << count) if count < 63 else shifted
        case "extract", args:
            return Call("extract", args, "int64")
    return None
