"""Torch layers whose weights are quantized, in any format."""

from garrison_dsl.nn.conversion import quantize_
from garrison_dsl.nn.layers import QuantExperts, QuantLinear

__all__ = ["QuantExperts", "QuantLinear", "quantize_"]
