"""File formats: bytes to records and arrays. Knows nothing of batches, ops or devices."""
