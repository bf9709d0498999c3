"""The kernels of a layer, built around the formats that it is given."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from garrison_dsl.ir.formats import Format
from garrison_dsl.ir.kernels import Kernel
from garrison_dsl.language import loads_module
from garrison_dsl.language.kernel_checks import static_sizes

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Variant:
    """What a kernel depends on, besides the weight's format."""

    dtype: torch.dtype
    bias: torch.dtype | None = None
    activations: Format | None = None
    routed: bool = False
    transposed: bool = False  # the input gradient
    static_scale: bool = False  # of the activations
    lookup: bool = False  # of an embedding's rows, in place of a product


@lru_cache(maxsize=256)
def kernel_for(weight: Format, variant: Variant) -> Kernel:
    """Its arguments are x, ids if it is routed, b if it has a bias, a for a static scale, and w."""
    [kernel] = loads_module(_text(weight, variant), "<layer>").kernels.values()
    *others, w = kernel.arguments
    arguments = (*others, replace(w, format=weight))
    lets = tuple(replace(let, tensor=replace(let.tensor, format=variant.activations or weight)) for let in kernel.lets)
    static = static_sizes(arguments, lets, kernel.output)
    return replace(kernel, arguments=arguments, lets=lets, static_sizes=tuple(s for s in kernel.sizes if s in static))


def _text(weight: Format, variant: Variant) -> str:
    """A format has no source text to paste in, so element types hold the formats' places."""
    dtype = _name(variant.dtype)
    if variant.lookup:
        rows = f"kernel lookup(ids: int32[M], w: {_placeholder(weight)}[N, K]) -> y: {dtype}[M, K]"
        return f"{rows} {{ y[m, k] = w[ids[m], k] }}"
    summed, column = "nk" if variant.transposed else "kn"
    experts, expert, slots, slot = ("E, ", "ids[m, j], ", "J, ", "j, ") if variant.routed else ("",) * 4
    arguments = [f"x: {dtype}[M, {summed.upper()}]"]
    let, rows, scale, bias = "", "x", "", ""
    if variant.routed:
        arguments.append("ids: int32[M, J]")
    if variant.bias:
        arguments.append(f"b: {_name(variant.bias)}[{experts}N]")
        bias = f" + b[{expert}n]"
    if variant.activations:
        let, rows = f"let xq: {_placeholder(variant.activations)}[m, k] = x[m, k]", "xq"
    if variant.static_scale:
        arguments.append("a: float32")
        let, scale = f"{let} / a", " * a"
    name = ("routed" if variant.routed else "linear") + ("_input_grad" if variant.transposed else "")
    return f"""
kernel {name}({", ".join(arguments)}, w: {_placeholder(weight)}[{experts}N, K])
    -> y: {dtype}[M, {slots}{column.upper()}] {{
  {let}
  y[m, {slot}{column}] = sum[{summed}]({rows}[m, {summed}] * w[{expert}n, k]){scale}{bias}
}}"""


def _placeholder(format: Format) -> str:
    return "int32" if format.decode.integer else "float32"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
