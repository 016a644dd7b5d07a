"""gpudata beside its peers. Peers import this package in environments that have no gpudata."""
