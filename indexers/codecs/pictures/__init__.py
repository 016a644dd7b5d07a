"""Encoded pictures, in files of their own or inside records."""
