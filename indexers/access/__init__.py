"""Bytes from files. `indexers.remote` stands in for them where a source is a URL."""
