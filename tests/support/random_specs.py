"""Draws a random, legal spec with one kernel, and small sizes for it. A seed always gives the same case."""

import os
import random
from dataclasses import dataclass

from support.random_formats import NARROW_FLOATS, Core, draw_core, draw_format, draw_lookup_format

_ACTIVATION_CORES = [Core(name, int(name[5])) for name in (*NARROW_FLOATS, "float8_e4m3fn")] + [Core("int8", 8)] * 2
_ACTIVATION_FORMATS = ["fp8_row", "fp8_group", "fp8_tensor", "int8_row", "mxfp8", "mxfp6_e3m2", "mxfp4", "nvfp4"]
_WEIGHT_FORMATS = ["fp8_block", "fp8_row", "int8_row", "mxfp4", "mxfp8", "nvfp4_swizzled", "bnb4", "gptq_act", "q4_k"]
_HALVES = ["float16", "bfloat16"]
_FUNCTIONS = ["relu({})", "gelu({})", "gelu_tanh({})", "silu({})", "tanh({})", "sigmoid({})", "clamp({}, -6, 5)"]
_FUNCTIONS += ["abs({})", "max({}, -0.5)", "floor({})", "erf(0.1 * {})"]


def seeds(default):
    """Those that GARRISON_SEEDS chooses, such as 0:300, or else the first `default`."""
    return range(*map(int, os.environ.get("GARRISON_SEEDS", f"0:{default}").split(":")))


@dataclass(frozen=True)
class Case:
    """`weights` names the arguments that a user would prepare."""

    text: str
    sizes: dict[str, int]
    weights: tuple[str, ...]


def draw(seed):
    return _Drawing(random.Random(seed), random.Random(f"lookups {seed}")).case()


class _Drawing:
    def __init__(self, rng, lookups):
        self.rng, self.lookups = rng, lookups
        self.formats, self.arguments, self.lets, self.weights = [], [], [], []
        self.exact_sizes = set()
        self.shrink = 16

    def case(self):
        rng = self.rng
        rows, x_axes, x_rows, experts, matrix = self.row_mapping()
        activation = self.activation(x_axes, x_rows)
        total = self.epilogue(self.sums(activation, experts, matrix), rows)
        output = f"{self.output_type()}[{', '.join(index.upper() for index in rows)}, N]"
        body = "\n  ".join([*self.lets, f"y[{', '.join(rows)}, n] = {total}"])
        kernel = f"kernel drawn({', '.join(self.arguments)}) -> y: {output} {{\n  {body}\n}}\n"
        uses = "use std.scaled; use std.mx; use std.bnb; use std.affine; use std.gguf"

        def long_size():
            return rng.choice([rng.randint(1, 400), 8 * rng.randint(1, 50), 64 * rng.randint(1, 6)])

        def row_count(most):
            return rng.choice([1, rng.randint(2, 17), rng.randint(1, most), rng.randint(1, most)])

        sizes = {"N": long_size(), "K": long_size(), "M": row_count(50 if "b" in rows else 150), "T": row_count(40)}
        sizes |= {"B": rng.randint(1, 3), "J": rng.randint(1, 4), "E": rng.randint(1, 6)}
        names = {"N", "K", *x_axes, *experts, *(index.upper() for index in rows)}
        # A size that only packed axes have is solved as filling their bytes.
        sizes = {name: size if name in self.exact_sizes else -(-size // 8) * 8 for name, size in sizes.items()}
        sizes = {name: size for name, size in sizes.items() if name in names}
        return Case("\n\n".join([uses, *self.formats, kernel]), sizes, tuple(self.weights))

    def argument(self, name, element, axes, packed=False):
        self.arguments.append(f"{name}: {element}" + (f"[{', '.join(axes)}]" if axes else ""))
        self.exact_sizes.update(letter for axis in axes[: len(axes) - packed] for letter in axis if letter.isupper())

    def new_format(self, **options):
        name = f"f{len(self.formats)}"
        self.formats.append(draw_format(self.rng, name, **options))
        if not options.get("encoded") and self.lookups.random() < 0.3:
            self.formats[-1] = draw_lookup_format(self.lookups, name)
            self.shrink *= 16
        return name

    def row_mapping(self):
        """The output's outer indices; the outer axes of x and their subscripts; the same for the weights."""
        kind = self.rng.choice(["flat"] * 6 + ["batch", "batch_of_weights", "gather", "segment", "grouped", "gathered"])
        index_type = self.rng.choice(["int32", "int32", "int64"])
        if kind == "gathered":
            self.argument("ids", index_type, ["T", "J"])
            return ["t", "j"], ["T"], ["t"], ["E"], ["ids[t, j]"]
        if kind.startswith("batch"):
            return ["b", "m"], ["B", "M"], ["b", "m"], *((["B"], ["b"]) if kind == "batch_of_weights" else ([], []))
        source, weights = (["M"], ["m"]), ([], [])
        if kind in ("gather", "grouped"):
            self.argument("token", index_type, ["M"])
            source = ["T"], ["token[m]"]
        if kind in ("segment", "grouped"):
            self.argument("offsets", index_type, ["E + 1"])
            weights = ["E"], ["segment(offsets, m)"]
        return ["m"], *source, *weights

    def activation(self, axes, subscripts):
        """Declares x, and gives the factor that the sums read."""
        rng = self.rng
        kind = rng.choice(["half"] * 6 + ["float32", "narrow", "stored", "stored", "on_the_fly", "on_the_fly"])
        core = rng.choice(_ACTIVATION_CORES)

        def quantized(encoded):
            own = rng.random() < 0.4
            return self.new_format(core=core, encoded=encoded) if own else rng.choice(_ACTIVATION_FORMATS)

        element = {"float32": "float32", "narrow": core.type}.get(kind) or rng.choice(_HALVES)
        element = quantized(encoded=False) if kind == "stored" else element
        self.shrink *= 64 if element == "int8" else 1
        transposed = rng.random() < 0.15

        def ordered(outer, inner):
            return [*outer[:-1], inner, outer[-1]] if transposed else [*outer, inner]

        self.argument("x", element, ordered(axes, "K"), packed=kind == "narrow" and core.bits < 8)
        own = [axis.lower() for axis in axes]
        source = f"x[{', '.join(ordered(own if kind == 'on_the_fly' else subscripts, 'k'))}]"
        if rng.random() < 0.1:
            self.argument("smooth", rng.choice([*_HALVES, "float32"]), ["K"])
            source += f" {rng.choice('*/')} smooth[k]"
        if kind != "on_the_fly":
            return source
        self.lets.append(f"let xq: {quantized(encoded=True)}[{', '.join(own)}, k] = {source}")
        return f"xq[{', '.join(subscripts)}, k]"

    def weight(self, name, experts, matrix, columns="N"):
        """Declares a weight, and gives a function from a column to the factor that a sum reads."""
        rng = self.rng
        kind, packed = rng.choice(["drawn"] * 7 + ["library", "library", "plain"]), False
        if kind == "plain":
            core = rng.choice([draw_core(rng), Core(rng.choice(_HALVES), 16)])
            element, packed = core.type, core.bits < 8
            self.shrink *= 1 << core.bits - 1 if "int" in element[:4] else 1
        else:
            element = self.new_format() if kind == "drawn" else rng.choice(_WEIGHT_FORMATS)
        step = -1 if rng.random() < 0.2 else 1
        self.argument(name, element, [*experts, *[columns, "K"][::step]], packed)
        self.weights.append(name)
        return lambda column: f"{name}[{', '.join([*matrix, *[column, 'k'][::step]])}]"

    def sums(self, activation, experts, matrix):
        kind = self.rng.choice(["one"] * 9 + ["interleaved", "halves", "two_weights"])
        first = self.weight("w", experts, matrix, "2 * N" if kind in ("interleaved", "halves") else "N")
        if kind == "one":
            factors = [activation, first("n")]
            self.rng.shuffle(factors)
            total = f"sum[k]({' * '.join(factors)})"
            return total if self.shrink == 16 and self.rng.random() < 0.6 else f"{total} / {self.shrink}"
        second = self.weight("u", experts, matrix) if kind == "two_weights" else first
        columns = {"interleaved": ("2 * n", "2 * n + 1"), "halves": ("n", "n + N")}.get(kind, ("n", "n"))
        for name, weight, column in zip(("gate", "up"), (first, second), columns):
            self.lets.append(f"let {name} = sum[k]({activation} * {weight(column)}) / {self.shrink}")
        return self.rng.choice(["silu(gate) * up", "gelu(gate) * clamp(up, -7, 7)", "gate + up", "max(gate, up)"])

    def epilogue(self, value, rows):
        rng = self.rng
        operands = {"alpha": [], "bias": ["n"], "gain": ["n"], "weight": rows, "residual": [*rows, "n"]}
        for step in rng.sample([*operands, "function", "leaky"], rng.choice([0, 0, 1, 1, 2, 3])):
            if step == "function":
                value = rng.choice(_FUNCTIONS).format(value)
            elif step == "leaky":
                self.lets.append(f"let before = {value}")
                value = "where(before > 0, before, 0.1 * before)"
            else:
                indices = operands[step]
                element = rng.choice([*_HALVES, "float32"]) if indices else "float32"
                self.argument(step, element, [index.upper() for index in indices])
                read = f"{step}[{', '.join(indices)}]" if indices else step
                value = f"{value} + {read}" if step in ("bias", "residual") else f"({value}) * {read}"
        return value

    def output_type(self):
        kind = self.rng.choice(["wide"] * 8 + ["narrow", "library", "drawn"])
        if kind == "drawn":
            return self.new_format(encoded=True)
        narrow = ["float8_e4m3fn", "float8_e5m2", "int8", "int4", "float4_e2m1fn", "int32"]
        return self.rng.choice({"wide": [*_HALVES, "float32"], "narrow": narrow, "library": _ACTIVATION_FORMATS}[kind])
