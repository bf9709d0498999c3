"""Calling kernels from torch: lowering on demand, preparing weights, and launching."""
