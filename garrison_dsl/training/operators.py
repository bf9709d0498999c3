"""The two torch operators through which a layer is differentiated and compiled.

The quantized weights stay inside them, since a compiled graph may reuse the memory of whatever an operator returns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from garrison_dsl.ir import kernels
from garrison_dsl.plan.launch import scratch_of
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.runtime.formats import FLOAT_TYPES, Format
from garrison_dsl.runtime.launch import result_of, stored_fields
from garrison_dsl.tensors import QuantizedTensor
from garrison_dsl.tensors.arguments import shape_at
from garrison_dsl.training.kept import after_backward, kept_for
from garrison_dsl.training.passes import Passes, Values, gemms_for, padded_rows
from garrison_dsl.training.regrouping import BIAS, OFFSETS, TILE_OFFSETS, Variant
from garrison_dsl.training.scheme import SEED


@cache
def passes_for(
    scheme: str,
    dtype: torch.dtype,
    weight: torch.dtype,
    gradient: torch.dtype,
    bias: torch.dtype | None,
    experts: bool,
    transposed: bool,
) -> Passes:
    elements = FLOAT_TYPES[dtype], FLOAT_TYPES[weight], FLOAT_TYPES[gradient], FLOAT_TYPES[bias] if bias else None
    return Passes(scheme, Variant(*elements, experts, transposed))


def sizes_of(rows: Any, weight: Tensor, transposed: bool) -> dict[str, Any]:
    columns = dict(zip("KN" if transposed else "NK", weight.shape[-2:]))
    return {"M": padded_rows(rows), **columns, **dict(zip("E", weight.shape[:-2]))}


def _forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    seed: Tensor | None,
    scheme: str,
    transposed: bool,
    keeps: bool,
    needs_dx: bool,
    needs_dw: bool,
    accumulates: bool,
) -> list[Tensor]:
    """The output, and then the bytes of each field that the weight gradient needs."""
    passes = _passes(x, w, bias, scheme, transposed)
    values: Values = {"x": x, "w": w, BIAS: bias, OFFSETS: offsets, SEED: seed}
    y = passes.forward(values, kept_for(w, scheme) if keeps else None, gemms_for(needs_dx, needs_dw))
    return [y, *(each for tensor in passes.saved if needs_dw for each in _bytes_of(values[tensor.name]))]


def _gradients(
    dy: Tensor,
    w: Tensor,
    offsets: Tensor | None,
    seed: Tensor | None,
    saved: list[Tensor],
    scheme: str,
    transposed: bool,
    keeps: bool,
    needs_dx: bool,
    dw_dtype: torch.dtype | None,
    dw: Tensor | None,
) -> list[Tensor]:
    """The gradients of `x` and of `w`, where they are needed. The second is added to `dw`, if that is given."""
    passes = passes_for(scheme, dy.dtype, w.dtype, dw_dtype or w.dtype, None, w.dim() == 3, transposed)
    values: Values = {"dy": dy, "w": w, SEED: seed}
    if offsets is not None:
        values.update({OFFSETS: offsets, TILE_OFFSETS: offsets // K_TILE})
    if dw is not None:
        values["dw"] = dw
    if dw_dtype:
        fields, sizes = iter(saved), tuple(sizes_of(dy.shape[0], w, transposed).items())
        values.update((tensor.name, _from_bytes(tensor, sizes, fields)) for tensor in passes.saved)
        values.update(zip("x", fields))
    results = passes.backward(values, kept_for(w, scheme) if keeps else None, gemms_for(needs_dx, bool(dw_dtype)))
    after_backward(w)
    return results


_TAGS = (torch.Tag.cudagraph_unsafe,)
forward = torch.library.custom_op("garrison::training_forward", _forward, mutates_args=(), tags=_TAGS)
gradients = torch.library.custom_op("garrison::training_gradients", _gradients, mutates_args=(), tags=_TAGS)


@forward.register_fake
def _fake_forward(x: Tensor, w: Tensor, bias: Tensor | None, *others: Any) -> list[Tensor]:
    from garrison_dsl.runtime.traced import symbolic_size

    _, _, scheme, transposed, _, _, needs_dw, _ = others
    sizes, saved = sizes_of(x.shape[0], w, transposed), _passes(x, w, bias, scheme, transposed).saved
    lengths = [symbolic_size(each.bytes, sizes) for tensor in saved if needs_dw for each in scratch_of(tensor)]
    return [x.new_empty(x.shape[0], sizes["N"]), *(x.new_empty(length, dtype=torch.uint8) for length in lengths)]


@gradients.register_fake
def _fake_gradients(dy: Tensor, w: Tensor, *others: Any) -> list[Tensor]:
    *_, transposed, _, needs_dx, dw_dtype, _ = others
    dx = [dy.new_empty(dy.shape[0], w.shape[-2 if transposed else -1])] if needs_dx else []
    return [*dx, w.new_empty(w.shape, dtype=dw_dtype)] if dw_dtype else dx


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, w, bias, offsets, seed, ctx.scheme, ctx.transposed, ctx.keeps, _, needs_dw, accumulates = inputs
    itself = [x] if needs_dw and _passes(x, w, bias, ctx.scheme, ctx.transposed).saves_x_itself else []
    ctx.save_for_backward(w, offsets, seed, *output[1:], *itself)
    ctx.set_materialize_grads(False)  # or each saved field would get a gradient of zeros
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.accumulating = w if accumulates else None  # a saved tensor may come back as a copy, which has no `grad`


def _backward(run: Callable[..., list[Tensor]], ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    (w, offsets, seed, *saved), dy = ctx.saved_tensors, grads[0]
    needs_dx, needs_dw, needs_bias, *others = ctx.needs_input_grad
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    dw_dtype, dw = w.dtype if needs_dw else None, None
    if needs_dw and ctx.accumulating is not None:
        dw_dtype, dw = torch.float32, ctx.accumulating.grad
    run = run if dw is None else _gradients  # the operator promises to change nothing
    results = run(dy, w, offsets, seed, saved, ctx.scheme, ctx.transposed, ctx.keeps, needs_dx, dw_dtype, dw)
    d_bias = dy.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if needs_bias else None
    dx, new_dw = results[0] if needs_dx else None, results[-1] if needs_dw and dw is None else None
    return dx, new_dw, d_bias, *(None for _ in others)


forward.register_autograd(partial(_backward, gradients), setup_context=_remember)


class EagerForward(torch.autograd.Function):
    """`forward` where nothing traces it, without the dispatcher's host time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        outputs = _forward(*inputs)
        _remember(ctx, inputs, outputs)
        return outputs[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:  # pyrefly: ignore[bad-override]
        return _backward(_gradients, ctx, [dy])


def _passes(x: Tensor, w: Tensor, bias: Tensor | None, scheme: str, transposed: bool) -> Passes:
    return passes_for(scheme, x.dtype, w.dtype, w.dtype, None if bias is None else bias.dtype, w.dim() == 3, transposed)


def _bytes_of(value: Tensor | QuantizedTensor) -> list[Tensor]:
    """As bytes, fields have no gradient, and torch needs to know nothing of their types."""
    fields = value.fields.values() if isinstance(value, QuantizedTensor) else [value]
    return [field.view(-1).view(torch.uint8) for field in fields]


def _from_bytes(tensor: kernels.Tensor, sizes: tuple[tuple[str, int], ...], fields: Iterator[Tensor]) -> Any:
    layout, format, shape = _layout(tensor, sizes)
    return result_of(
        {key: next(fields).view(dtype).view(own) for key, own, dtype in layout}, tensor.name, format, shape
    )


@lru_cache(maxsize=4096)
def _layout(tensor: kernels.Tensor, sizes: tuple[tuple[str, int], ...]) -> tuple[Any, Format, tuple[int, ...]]:
    return stored_fields(tensor, dict(sizes)), Format(tensor.format), shape_at(tensor, dict(sizes))
