"""The tuned CUDA template: producer warps fill a ring of stages, and consumer warpgroups decode and multiply."""
