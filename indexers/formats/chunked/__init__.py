"""What HDF5 and Zarr share: arrays that are stored in a grid of chunks, each compressed by itself."""
