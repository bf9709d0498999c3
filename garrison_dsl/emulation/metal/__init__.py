"""Runs Metal source on the CPU, behind the interface of `torch.mps.compile_shader`."""

from garrison_dsl.emulation.metal.shader import compile_shader

__all__ = ["compile_shader"]
