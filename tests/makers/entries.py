"""Seek points for pictures in memory."""

from dataclasses import replace

from indexers.codecs.pictures.column import Pictures
from indexers.contract import Entries, Tally
from tests.makers.decoding import blobs_of


def with_points(pictures, entries, **options):
    """Pictures that have these entries, and their tally."""
    stored, tally = blobs_of(*entries), Tally()
    blobs = replace(blobs_of(*pictures), seek_points=Entries(stored.data, stored.starts, stored.sizes, tally))
    return Pictures(blobs, **options), tally
