"""The formats. Each has a folder here and a name in `registry`, and says what it is through `base.Format`.

The folders `arrays`, `archives`, `chunked` and `columnar` hold what several formats share. `annotations` reads the
labels that lie beside pictures, and `writers` says what an export asks of a format.
"""
