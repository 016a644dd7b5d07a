"""Fast, exact loading and augmentation of TFRecord, npy and FITS data."""
