"""Threads, processes, clusters and clocks. Knows nothing of datasets or ops."""
