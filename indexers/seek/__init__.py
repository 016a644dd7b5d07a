"""Seek points: where decoding can start in the middle of a JPEG or a Rice tile. See docs/seek-points.md."""
