"""The CUDA kernels: the tensor-core GEMM with its components, and the SIMT fallback."""
