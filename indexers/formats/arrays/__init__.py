"""What npy and FITS share: files that hold arrays."""
