"""What CSV, Parquet and FITS tables share: files in which each row is a sample."""
