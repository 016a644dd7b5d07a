"""FITS images, plain or tile-compressed, with the values and dtypes that astropy gives."""

from indexers.fits.scanning import scan
from indexers.fits.tables import FitsTable, table

__all__ = ["FitsTable", "scan", "table"]
