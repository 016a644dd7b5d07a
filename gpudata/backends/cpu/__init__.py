"""The CPU back end: fused numba kernels, in threads that hold no GIL."""
