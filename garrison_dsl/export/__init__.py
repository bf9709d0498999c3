"""Kernels as files that run without Garrison: a shared library with a header and a manifest, or Metal source."""
