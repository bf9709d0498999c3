"""Runs generated GPU source on the CPU, so that its values can be checked without the hardware."""
