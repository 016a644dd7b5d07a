"""Ops. They see no pixels: each adds to the plans of a draft."""
