"""Garrison: a compiler for quantized GEMMs."""
