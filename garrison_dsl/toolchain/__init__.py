"""From a TileLang program to a loadable library: TileLang, nvcc, the host compiler and the disk cache."""
