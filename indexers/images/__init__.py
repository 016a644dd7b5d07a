"""Encoded pictures, in files of their own or inside records."""

from indexers.images.folders import scan, table

__all__ = ["scan", "table"]
