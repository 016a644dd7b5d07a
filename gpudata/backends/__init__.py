"""Back ends run plans: `cpu` with numba."""
