"""Folders that `gpudata export` wrote: their manifest, and the tables that read them back."""
