"""Folders that `gpudata export` wrote: their manifest, and reading them back. docs/export.md gives the formats."""
