"""Writes the text of a TileLang program: its lines, its names and its parameters."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Generator, Mapping
from contextlib import contextmanager

from garrison_dsl.hardware.targets import Target
from garrison_dsl.ir.expr import Expr, Int, Size
from garrison_dsl.ir.formats import Field
from garrison_dsl.ir.kernels import Tensor
from garrison_dsl.ir.lowered import field_key
from garrison_dsl.ir.program import Parameter, Program, TensorMap
from garrison_dsl.ir.simplify import simplify
from garrison_dsl.ir.storage import Storage
from garrison_dsl.ir.types import E2M1, IntType

BLOCKS = "$blocks"
_CUDA_FLOATS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
_DIALECTS = {"cuda": "tilelang.language", "cpu": "tilelang.cpu.language", "metal": "tilelang.metal.language"}


class Writer:
    def __init__(self, name: str, target: Target, tensors: Mapping[str, Tensor]) -> None:
        self.name, self.target, self.tensors = name, target, tensors
        self.prelude = [f'#include "garrison/{target.backend}.h"']
        self.functions: dict[str, str] = {}  # device function to result type
        self.parameters: dict[str, Parameter] = {}
        self.derived: dict[str, Expr] = {}
        self.tensor_map: TensorMap | None = None
        self._lines: list[str] = []
        self._depth = 2
        # On Metal, TileLang would let a variable hide a function that it calls.
        self._names = Counter(("min", "max", "select") if target.backend == "metal" else ())

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def comment(self, text: str) -> None:
        self.line(f"# {text}")

    @contextmanager
    def block(self, header: str) -> Generator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def fresh(self, stem: str) -> str:
        self._names[stem] += 1
        return stem if self._names[stem] == 1 else f"{stem}_{self._names[stem]}"

    def function(self, name: str, dtype: str) -> str:
        self.functions[name] = dtype
        return f"gq_{name}"

    def parameter(self, key: str, dtype: str = "int32") -> str:
        """A spec's names get a prefix, so that none can clash with a word of Python, C or CUDA."""
        if key not in self.parameters:
            prefix = "own" if key.startswith("$") else "size" if dtype == "int32" else "arg"
            stem = f"{prefix}_{re.sub(r'[^A-Za-z0-9]+', '_', key).strip('_')[:40]}".rstrip("_")
            taken = {name for each in self.parameters.values() for name in (each.name, f"{each.name}_desc")}
            names = (stem + f"_{number}" * (number > 0) for number in range(len(taken) + 1))
            self.parameters[key] = Parameter(next(name for name in names if name not in taken), key, dtype)
        return self.parameters[key].name

    def on_host(self, key: str, value: Expr) -> Size:
        """A function of the sizes, computed once at the launch instead of by every thread."""
        self.derived[key] = value
        return Size(key)

    def pointer(self, key: str, written: bool = False) -> str:
        name = self.parameter(key, "tensor")
        if not written:
            return f"{name}.data"
        return f'T.access_ptr({name}[{", ".join("0" for _ in self._declaration(key)[0])}], "rw")'

    def finish(self, blocks: Expr, threads: int, fuses_multiply_add: bool = True) -> Program:
        on_cpu = self.target.backend == "cpu"
        grid = "1" if on_cpu else self.parameter(BLOCKS)
        dynamic: dict[str, None] = {}
        declared = [self._declare(each, dynamic) for each in list(self.parameters.values()) if each.dtype == "tensor"]
        scalars = [each for each in self.parameters.values() if each.dtype != "tensor" and each.name not in dynamic]
        declared += [f"{each.name}: T.{each.dtype}" for each in scalars] + ["block: T.int32"] * on_cpu
        prelude = "\n".join(self._metal_prelude(fuses_multiply_add) if self.target.backend == "metal" else self.prelude)
        head = ["from functools import partial", "", f"import {_DIALECTS[self.target.backend]} as T", ""]
        head += [f'PRELUDE = r"""\n{prelude}\n"""']
        head += [
            f'gq_{name} = partial(T.call_extern, "{dtype}", "gq_{name}")'
            for name, dtype in sorted(self.functions.items())
        ]
        head += [f'{name} = T.dynamic("{name}")' for name in dynamic]
        head += ["", "", "@T.prim_func", f"def {self.name}(", *(f"    {each}," for each in declared), "):"]
        kernel = "T.Kernel(1)" if on_cpu else f"T.Kernel({grid}, threads={threads}, prelude=PRELUDE) as block"
        text = "\n".join([*head, f"    with {kernel}:", *self._lines, ""])
        parameters, derived = tuple(self.parameters.values()), tuple(self.derived.items())
        return Program(
            self.name, text, parameters, blocks, threads, self.tensor_map, fuses_multiply_add, derived, prelude
        )

    def _metal_prelude(self, fuses_multiply_add: bool) -> list[str]:
        """Pragmas stand in for compiler flags. Fast math, which a user can turn on in torch, would lose NaNs."""
        pragmas = ["#pragma METAL fp math_mode(safe)", *["#pragma METAL fp contract(off)"] * (not fuses_multiply_add)]
        means = ['#include "garrison/metal_mean.h"'] if self.functions.keys() & {"tally", "mean"} else []
        return ["#include <metal_stdlib>", *pragmas, *self.prelude, *means]

    def _declare(self, parameter: Parameter, dynamic: dict[str, None]) -> str:
        shape, dtype = self._declaration(parameter.key)
        sizes = []
        for axis, size in enumerate(shape):
            if isinstance(size, Int):
                sizes.append(str(max(size.value, 1)))
            else:
                sizes.append(self.parameter(size.name) if isinstance(size, Size) else f"extent{axis}_{parameter.name}")
                dynamic[sizes[-1]] = None
        return f'{parameter.name}: T.Tensor(({", ".join(sizes)}{"," * (len(sizes) == 1)}), "{dtype}")'

    def _declaration(self, key: str) -> tuple[list[Expr | None], str]:
        """A tensor keeps its semantic type wherever TileLang can declare it. Garrison's own buffers are words."""
        tensor = self.tensors.get(key.split(".")[0])
        if tensor is None:
            return [None], "uint32"
        storage, on_cuda = Storage(tensor.format, tensor.shape), self.target.backend == "cuda"
        stored = next(each for name, each in storage.tensors.items() if field_key(tensor.name, name) == key)
        shape: list[Expr | None] = [*map(simplify, stored.shape)] or [Int(1)]
        member, word, last = stored.member, stored.word, shape[-1]
        nibbles = isinstance(member, Field) and member.type == E2M1 and member.along >= len(member.subscripts) - 1
        if on_cuda and nibbles and word.bits == 8 and isinstance(last, Int):
            return [*shape[:-1], last * 2], str(E2M1)
        declarable = isinstance(word, IntType) or word.bits == 32 or (on_cuda and str(word) in _CUDA_FLOATS)
        return shape, str(word) if declarable else f"uint{word.bits}"
