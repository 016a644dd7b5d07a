"""The `gpudata` command: click commands and their rendering."""
