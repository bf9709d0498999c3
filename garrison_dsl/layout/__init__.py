"""The layout algebra: functions from coordinates to offsets, given by hierarchical shapes and strides."""

from garrison_dsl.layout.algebra import Layout, Nested

__all__ = ["Layout", "Nested"]
