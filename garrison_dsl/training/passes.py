"""A layer's forward and backward passes, on plain tensors with no autograd."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from garrison_dsl.ir import kernels
from garrison_dsl.plan.packing import K_TILE
from garrison_dsl.training.any_tokens import AnyTokens
from garrison_dsl.training.regrouping import Regrouped, Variant
from garrison_dsl.training.scheme import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, scheme_with

Values = dict[str, Any]  # by the names of a scheme's tensors


def gemms_for(needs_dx: bool, needs_dw: bool) -> tuple[str, ...]:
    """The GEMMs of a backward pass."""
    return tuple(name for name, needed in ((INPUT_GRADIENT, needs_dx), (WEIGHT_GRADIENT, needs_dw)) if needed)


def padded_rows(rows: Any) -> Any:
    """The number may be symbolic. No rows at all are padded too, so that no kernel meets an empty sum."""
    return ((max if isinstance(rows, int) else torch.sym_max)(rows, 1) + K_TILE - 1) // K_TILE * K_TILE


class Passes:
    """`values` holds what the kernels read, and gains what they quantize. What it holds is not computed again."""

    def __init__(self, key: str, variant: Variant) -> None:
        scheme = scheme_with(key)
        self._regrouped, self._emulated = Regrouped(scheme.kernels, variant), scheme.emulated
        self.operands = cache(self._regrouped.operands)
        self._quantizer, self._gemm = cache(self._new_quantizer), cache(self._new_gemm)
        saved = self.operands("x", (WEIGHT_GRADIENT,))
        self.saves_x_itself = "x" in saved
        self.saved: tuple[kernels.Tensor, ...] = tuple(self._regrouped.tensor(name) for name in saved if name != "x")

    def forward(self, values: Values, kept: Values | None, later: Sequence[str]) -> Tensor:
        """`later` names the GEMMs of the backward pass. `kept` holds the quantized weights between calls."""
        rows = values["x"].shape[0]
        values["x"] = _padded(values["x"])
        self._quantize("x", (FORWARD, *later), values)
        self._quantize_weight((FORWARD,) if kept is None else (FORWARD, *later), values, kept)
        return _unpadded(_call(self._gemm(FORWARD), values), rows)

    def backward(self, values: Values, kept: Values | None, gemms: tuple[str, ...]) -> list[Tensor]:
        """The results of `gemms`. If `values` has a `dw`, the weight gradient is added to that."""
        rows, results = values["dy"].shape[0], []
        values.update({name: _padded(values[name]) for name in ("dy", "x") if name in values})
        self._quantize("dy", gemms, values)
        if INPUT_GRADIENT in gemms:
            self._quantize_weight(gemms, values, kept)
            results.append(_unpadded(_call(self._gemm(INPUT_GRADIENT), values), rows))
        if WEIGHT_GRADIENT in gemms:
            results.append(_call(self._gemm(WEIGHT_GRADIENT, "dw" in values), values))
        return results

    def kernels(self, later: tuple[str, ...], keeps: bool, accumulates: bool) -> Iterator[AnyTokens]:
        """Those of a forward and a backward pass."""
        every = (FORWARD, *later)
        weights = [("w", every)] if keeps else [("w", (FORWARD,)), ("w", later)]
        for origin, gemms in (("x", every), *weights, ("dy", later)):
            if names := tuple(name for name in self.operands(origin, gemms) if name != origin):
                yield self._quantizer(names)
        yield from map(self._gemm, every)
        if accumulates and WEIGHT_GRADIENT in later:
            yield self._gemm(WEIGHT_GRADIENT, True)

    def _quantize(self, origin: str, gemms: tuple[str, ...], values: Values) -> Values:
        if not (names := tuple(name for name in self.operands(origin, gemms) if name not in values)):
            return {}
        results = _call(self._quantizer(names), values)
        values.update(new := dict(zip(names, results if len(names) > 1 else [results])))
        return new

    def _quantize_weight(self, gemms: tuple[str, ...], values: Values, kept: Values | None) -> None:
        kept = {} if kept is None else kept
        values.update(kept)
        kept.update(self._quantize("w", gemms, values))

    def _new_quantizer(self, names: tuple[str, ...]) -> AnyTokens:
        return AnyTokens(self._regrouped.quantizer(names), self._emulated)

    def _new_gemm(self, name: str, accumulates: bool = False) -> AnyTokens:
        return AnyTokens(self._regrouped.gemm(name, accumulates), self._emulated)


def _call(kernel: AnyTokens, values: Mapping[str, Any]) -> Any:
    return kernel(*(values[name] for name in kernel._open))


def _padded(rows: Tensor) -> Tensor:
    missing = padded_rows(rows.shape[0]) - rows.shape[0]
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows


def _unpadded(result: Tensor, rows: int) -> Tensor:
    return result if result.shape[0] == rows else result[:rows].detach()  # a view could not be changed in place
