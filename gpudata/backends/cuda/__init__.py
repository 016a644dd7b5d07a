"""The CUDA back end: threads fill pinned memory, one copy takes it to the GPU, and kernels do the rest there."""
