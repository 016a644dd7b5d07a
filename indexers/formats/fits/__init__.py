"""FITS images, plain or tile-compressed, with the values and dtypes that astropy gives."""

from indexers.formats.fits.table import FitsTable, scan, table

__all__ = ["FitsTable", "scan", "table"]
