"""Takes weights that other libraries quantized, as formats of the standard library, with no requantizing."""

from garrison_dsl.checkpoints.live import convert
from garrison_dsl.checkpoints.models import load_model
from garrison_dsl.checkpoints.reading import read, read_activations

__all__ = ["convert", "load_model", "read", "read_activations"]
