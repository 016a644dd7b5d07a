"""NumPy's npy files, and npz archives of them. Nothing is ever unpickled."""

from indexers.formats.npy.table import scan, table

__all__ = ["scan", "table"]
