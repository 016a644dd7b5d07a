"""Threads, processes, clusters and clocks. Nothing here knows of datasets or ops."""
