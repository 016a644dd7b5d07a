"""Datasets: random access to samples, a column at a time."""
