"""Decoders: from bytes, a region and seek points to pixels."""
