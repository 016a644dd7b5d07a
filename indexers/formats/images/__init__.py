"""Picture files, with labels from their folders."""

from indexers.formats.images.table import scan, table

__all__ = ["scan", "table"]
