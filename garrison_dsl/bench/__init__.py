"""Timing kernels beside other libraries, in one process and by one method."""
