"""A few dozen small kernels that together take every path of a target."""
