"""Linear layers and mixtures of experts, for any format."""

from __future__ import annotations

import torch
from torch import Tensor

from garrison_dsl.errors import error
from garrison_dsl.nn.base import QuantizedLayer
from garrison_dsl.nn.formats import format_from
from garrison_dsl.nn.parameter import QuantizedParameter
from garrison_dsl.nn.weight import check_finite, encoded
from garrison_dsl.tensors import Format, QuantizedTensor
from garrison_dsl.tensors.binding import describe


class QuantLinear(QuantizedLayer, torch.nn.Linear):  # pyrefly: ignore[inconsistent-inheritance]
    """`x @ w.T + bias` for a frozen `w[N, K]`. `activations` is a format to which each call quantizes `x`."""

    def __init__(
        self,
        w: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        activations: Format | str | None = None,
        input_scale: float | None = None,
    ) -> None:
        super().__init__(w, bias, activations, input_scale, "NK")

    @staticmethod
    def from_float(
        linear: torch.nn.Linear, format: Format | str, *, activations: Format | str | None = None
    ) -> QuantLinear:
        """The new layer has its own copy of the bias. On the meta device nothing is encoded, so any format will do."""
        if not isinstance(linear, torch.nn.Linear):
            fix = "for a weight alone, use QuantLinear(format.quantize(weight))"
            raise error(f"from_float takes a torch.nn.Linear, not {describe(linear)}", fix)
        check_finite(linear.weight, repr(linear))
        bias = linear.bias
        if bias is not None:
            bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        layer = QuantLinear(encoded(format_from(format), linear.weight), bias, activations=activations)
        layer.weight = QuantizedParameter.of(layer._weight, linear.weight.dtype)
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:  # pyrefly: ignore[bad-override-param-name]
        x = self._checked_input(x)
        if x.dim() == 2:
            return self._product(x, None)
        rows = x.flatten(0, -2) if x.dim() > 2 else x.unsqueeze(0)
        return self._product(rows, None).view(*x.shape[:-1], self.out_features)


class QuantExperts(QuantizedLayer):
    """One projection of a mixture of experts: frozen `w[E, N, K]` and `bias[E, N]`, in one launch."""

    def __init__(
        self,
        w: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        activations: Format | str | None = None,
        input_scale: float | None = None,
    ) -> None:
        super().__init__(w, bias, activations, input_scale, "ENK")
        self.num_experts = w.shape[0]

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        """`ids[..., J]` names each token's experts, or -1 for none, and the result is `[..., J, N]`.

        `x` is `[..., K]`, a row for each token, or `[..., J, K]`, a row for each of its experts.
        """
        x = self._checked_input(x)
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64) or not ids.dim():
            raise error(f"the experts' ids cannot be {describe(ids)}", "give an int32 or int64 tensor [..., J]")
        if x.dim() == ids.dim() and x.shape[:-1] == ids.shape[:-1]:
            slots = ids.shape[-1]
        elif x.shape[:-1] == ids.shape:
            slots = 1
        else:
            message = f"the input {describe(x)} does not go with the ids {describe(ids)}"
            raise error(message, "for ids [..., J], give an input [..., K] or [..., J, K]")
        rows = x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)
        if ids.dtype == torch.int64:
            ids = ids.clamp(-1, self.num_experts).int()  # or 2^32 would wrap round to expert 0
        y = self._product(rows, ids.reshape(rows.shape[0], slots))
        return y.view(*ids.shape, self.out_features)
