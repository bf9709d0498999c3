"""Makes a projection from what was copied into a destination: stacks experts, cuts out the worker's part, and fuses."""

from __future__ import annotations

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import garrison_dsl as gq
from garrison_dsl import nn
from garrison_dsl.errors import error
from garrison_dsl.vllm.layers import Launch, Projection
from garrison_dsl.vllm.tracing import Destination, Piece


@dataclass(frozen=True)
class _Block:
    """`rows` and `columns` of `w` are the weights of `experts`, from the destination's `row` on."""

    w: gq.QuantizedTensor
    rows: range
    columns: range
    row: int
    experts: tuple[int, ...]
    activations: gq.Format | None
    input_scale: float | None

    @property
    def is_exact(self) -> bool:
        return (len(self.rows), len(self.columns)) == self.w.shape[-2:]


def assembled(destination: Destination, device: torch.device, bias: Tensor | None = None) -> Projection | None:
    """None if the destination got only floats. `bias` is that of experts, [E, N]."""
    destination.check_filled()
    groups: dict[object, list[Piece]] = defaultdict(list)
    for piece in _merged(destination.pieces()):
        source = piece.source
        kind = source.w.format, source.shape[-2:], source.activations, source.input_scale is None
        groups[piece.row, piece.rows, piece.columns, kind].append(piece)
    if not groups:
        return None
    blocks = [_cut(_block(pieces, destination, device), destination) for pieces in groups.values()]
    if len({block.experts for block in blocks}) == 1:  # or some experts might fuse and others not
        blocks = _fused(blocks)
    shards: dict[range, list[Launch]] = defaultdict(list)
    for block in blocks:
        shards[range(block.row, block.row + len(block.rows))].append(_launch(block, destination, bias))
    for layout, values in destination.floats():
        row = int(layout.storage_offset()) // destination.shape[-1]
        shards[range(row, row + len(layout))].append(_float_launch(values, destination, device))
    order = sorted(shards, key=lambda rows: rows.start)
    if [rows.start for rows in order] != [0, *(rows.stop for rows in order[:-1])]:
        message = f"the experts of '{destination.name}' are not stored in the same parts"
        raise error(message, "serve a checkpoint in which all of a layer's experts are stored alike")
    return Projection([shards[rows] for rows in order])


def quantized(
    destination: Destination,
    device: torch.device,
    format: gq.Format,
    activations: gq.Format | None = None,
    bias: Tensor | None = None,
) -> Projection:
    """Quantizes a destination that got only floats. Its shards are fused first, so they share any global scale."""
    values = destination.values(device)
    fix = "repair the weight, or name its layer in skip"
    if not torch.stack(values.aminmax()).isfinite().all():
        raise error(f"cannot quantize '{destination.name}': it holds an infinity or a NaN", fix)
    try:
        w = format.quantize(values)
    except gq.Error as problem:
        message = (
            f"cannot quantize '{destination.name}' of shape {list(values.shape)}: {problem.diagnostics[0].message}"
        )
        raise error(message, "choose another format, or name its layer in skip") from None
    experts = tuple(range(math.prod(w.shape[:-2])))
    block = _Block(w, range(w.shape[-2]), range(w.shape[-1]), 0, experts, activations, None)
    return Projection([[_launch(block, destination, bias)]])


def _merged(pieces: Iterable[Piece]) -> list[Piece]:
    """vLLM cuts a fused weight into its shards. Where they land side by side again, the codes need not move."""
    merged: list[Piece] = []
    for piece in sorted(pieces, key=lambda piece: (piece.expert, piece.row)):
        last = merged[-1] if merged else None
        if last and piece == replace(last, row=last.row + len(last.rows), rows=range(last.rows.stop, piece.rows.stop)):
            merged[-1] = replace(last, rows=range(last.rows.start, piece.rows.stop))
        else:
            merged.append(piece)
    return merged


def _block(pieces: Sequence[Piece], destination: Destination, device: torch.device) -> _Block:
    """One piece of a linear layer, or like pieces of experts, stacked."""
    first, experts = pieces[0], tuple(piece.expert for piece in pieces)
    fields = {}
    for name, model in _matrix_fields(first).items():
        fields[name] = torch.empty((len(pieces), *model.shape), dtype=model.dtype, device=device)
    for place, piece in enumerate(pieces):
        for name, field in _matrix_fields(piece).items():
            fields[name][place].copy_(field)
    leading = (len(pieces),) if len(destination.shape) == 3 else ()
    w = first.source.w.format.bind(fields, (*leading, *first.source.shape[-2:]))
    scale = _shared_scale(piece.source.input_scale for piece in pieces)
    return _Block(w, first.rows, first.columns, first.row, experts, first.source.activations, scale)


def _matrix_fields(piece: Piece) -> dict[str, Tensor]:
    w = piece.source.w
    return w.fields if len(w.shape) == 2 else {name: field[piece.source_expert] for name, field in w.fields.items()}


def _shared_scale(scales: Iterable[float | None]) -> float | None:
    """The largest static scale clips no layer's input more than its own scale would."""
    return max((scale for scale in scales if scale), default=None)


def _cut(block: _Block, destination: Destination) -> _Block:
    w, spans = block.w, {-2: block.rows, -1: block.columns}
    for dim, span in spans.items():
        try:
            w, spans[dim] = nn.narrow(w, dim, span.start, len(span)), range(len(span))
        except gq.Error:
            name, axis = re.sub(r"\.\d+\.", ".*.", destination.name), "rows" if dim == -2 else "columns"
            message = f"'{name}' in {w.format.name} cannot be cut into parts of {len(span)} {axis}"
            warnings.warn(f"{message}, so this worker keeps and multiplies all {w.shape[dim]}", stacklevel=2)
    return replace(block, w=w, rows=spans[-2], columns=spans[-1])


def _fused(blocks: Sequence[_Block]) -> list[_Block]:
    """Neighbours along N become one weight, and so one launch, unless that would change a value."""
    runs: list[list[_Block]] = []
    for block in sorted(blocks, key=lambda block: block.row):
        if runs and _follows(runs[-1][-1], block):
            runs[-1].append(block)
        else:
            runs.append([block])
    return [block for run in runs for block in _joined(run)]


def _follows(last: _Block, block: _Block) -> bool:
    kinds = {(each.w.format, each.activations, each.input_scale is None) for each in (last, block)}
    return len(kinds) == 1 and last.is_exact and block.is_exact and block.row == last.row + len(last.rows)


def _joined(run: list[_Block]) -> list[_Block]:
    if len(run) == 1:
        return run
    try:
        w = nn.cat([block.w for block in run], -2)
    except gq.Error:  # they differ in a global scale, or in an order of columns
        return run
    scale = _shared_scale(block.input_scale for block in run)
    return [replace(run[0], w=w, rows=range(w.shape[-2]), input_scale=scale)]


def _launch(block: _Block, destination: Destination, bias: Tensor | None) -> Launch:
    w, slots = block.w, None
    *_, height, width = w.shape
    if len(w.shape) == 2:
        layer = nn.QuantLinear(w, activations=block.activations, input_scale=block.input_scale)
    else:
        if bias is not None:
            own = bias.detach()[list(block.experts)].narrow(1, block.row, len(block.rows))
            bias = torch.nn.functional.pad(own, (block.rows.start, height - block.rows.stop)).contiguous()
        layer = nn.QuantExperts(w, bias, activations=block.activations, input_scale=block.input_scale)
        if len(block.experts) < destination.shape[0]:
            slots = torch.full(destination.shape[:1], -1, device=w.device)
            slots[list(block.experts)] = torch.arange(len(block.experts), device=w.device)
    padding = block.columns.start, width - block.columns.stop
    outputs = None if len(block.rows) == height else block.rows
    return Launch(layer.to(destination.dtype).requires_grad_(False), padding, outputs, slots)


def _float_launch(values: Tensor, destination: Destination, device: torch.device) -> Launch:
    """A shard that the checkpoint left in floats, or the zeros that pad a vocabulary."""
    if len(destination.shape) != 2 or values.shape[1:] != destination.shape[1:]:
        message = f"only some of '{destination.name}' is quantized"
        raise error(message, "serve a checkpoint in which a layer's experts are all quantized, or all in floats")
    layer = torch.nn.Linear(values.shape[1], len(values), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(values.to(device, destination.dtype, copy=True).contiguous(), requires_grad=False)
    return Launch(layer)
