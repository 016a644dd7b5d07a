"""Bytes from files and from object stores. Only this package asks whether a location is local or a URL."""
