"""NumPy's npy files, and npz archives of them. Nothing is ever unpickled."""

from indexers.npy.scanning import scan
from indexers.npy.tables import table

__all__ = ["scan", "table"]
