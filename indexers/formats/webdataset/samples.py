"""The scan of a tar archive, with the samples that its members would make as a WebDataset shard.

A member's name is a key and, after the first dot of the file's own name, a suffix. Those that share a key are a sample.
"""

import os
import re
from collections.abc import Sequence

import numpy as np

from indexers.base.arena import Array
from indexers.base.names import is_side_file
from indexers.contract import Scan
from indexers.formats.archives.listing import Listing, is_hidden
from indexers.formats.archives.records import FOLDER, NO_SAMPLE, SIDE, UNSEEN
from indexers.formats.base import Format
from indexers.formats.webdataset import kernels
from indexers.formats.webdataset.tar import list_tar
from indexers.storage.files import File
from indexers.storage.members import plain_name

_MOST_SUFFIXES = 4096  # with more, the dots are in the names of plain files
_METADATA = re.compile(r"__[^/]*__($|/)")  # which the webdataset package passes over
_COUNTING = re.compile(r"\d.*\.")  # as in cat.17.jpg, where "17.jpg" is no field


def scan_tar(file: File, salvage: bool, formats: Sequence[Format]) -> Scan:
    """The scan of an archive, in which each member has its sample and suffix in case the archive is a shard."""
    listing, facts = list_tar(file, salvage)
    pictures = next(format for format in formats if format.is_pictures)
    listing.kinds.append((pictures.name, {"dtype": "uint8", "channels": 3}))  # the kernel's ORDINARY_PICTURE
    members, text = listing.members, np.frombuffer(listing.names, np.uint8)
    ends = np.flatnonzero(text == 0)
    is_keyed = (members["kind"] != FOLDER) & (facts[:, kernels.DOT] < ends - 1)
    for number in np.flatnonzero(facts[:, kernels.TYPE] != kernels.PLAIN).tolist():
        name = plain_name(_name(listing, ends, number))
        is_keyed[number] &= not (is_hidden(name) or _METADATA.match(name))
    keyed = np.flatnonzero(is_keyed)

    suffixes, suffix_ids = _suffixes(listing.names, facts[keyed, kernels.SUFFIX], facts[keyed, kernels.DOT])
    is_side = np.array([is_side_file(f"key.{suffix}") for suffix in suffixes], bool)[suffix_ids]
    is_unread = np.array([is_side_file(f"key.{suffix}", tables=True) for suffix in suffixes], bool)[suffix_ids]
    members["kind"][keyed[is_unread & (members["kind"][keyed] == UNSEEN)]] = SIDE
    listing.look_inside(file, formats)

    members["sample"], hints = NO_SAMPLE, {"shared": False, "regular": False}
    if 0 < len(suffixes) <= _MOST_SUFFIXES:
        samples = _samples(facts[keyed, kernels.KEY], suffix_ids)
        sizes = np.bincount(samples)
        has_data = np.bincount(samples[~is_side], minlength=len(sizes)) > 0
        is_regular = np.array([not _COUNTING.search(suffix) for suffix in suffixes])[suffix_ids]
        judged = has_data if has_data.any() else sizes > 0
        regular = np.bincount(samples[is_regular], minlength=len(sizes))[judged] > 0
        is_field = np.array([suffix != "xml" for suffix in suffixes])[suffix_ids]  # as PASCAL VOC has beside pictures
        fields = np.bincount(samples[is_field], minlength=len(sizes))[judged]
        hints = {"shared": bool((fields > 1).mean() >= 0.5), "regular": bool(regular.mean() > 0.5)}
        kept = np.ones(len(keyed), bool)
        if has_data.mean() >= 0.5:  # a README.txt among them is no sample
            lone = (sizes == 1) & ~has_data
            in_others = np.bincount(suffix_ids[~lone[samples]], minlength=len(suffixes)) > 0
            for at in np.flatnonzero(lone[samples]).tolist():
                stem = _name(listing, ends, keyed[at]).rpartition("/")[2].partition(".")[0]
                kept[at] = in_others[suffix_ids[at]] and not is_side_file(stem)
        members["sample"][keyed[kept]], members["suffix"][keyed] = samples[kept], suffix_ids
    else:
        suffixes = []
    is_flat = b"/" not in listing.names.replace(b"./", b"")
    return listing.as_scan(suffixes=suffixes, flat=is_flat, damaged=bool(listing.damage), **hints)


def _name(listing: Listing, ends: Array, number: int) -> str:
    return os.fsdecode(listing.names[ends[number - 1] + 1 if number else 0 : ends[number]])


def _suffixes(names: bytes, hashes: Array, dots: Array) -> tuple[list[str], Array]:
    """The suffixes in lower case and in the order of their appearance, and the place of each member's among them."""
    distinct = np.unique(hashes)
    places, firsts = distinct.searchsorted(hashes), np.empty(len(distinct), np.int64)
    firsts[places[::-1]] = dots[::-1]
    numbers, ids = dict[str, int](), np.empty(len(distinct), np.int64)
    for place in firsts.argsort().tolist():
        suffix = os.fsdecode(names[firsts[place] + 1 : names.index(0, firsts[place])]).lower()
        ids[place] = numbers.setdefault(suffix, len(numbers))
    return list(numbers), ids[places]


def _samples(keys: Array, suffixes: Array) -> Array:
    """The sample of each member, numbered in the order of appearance.

    `tar` stores a folder's files in any order, so a key's members need not be neighbours. But where a key comes again
    with a suffix that it has had, each run of it is a sample, as the webdataset package has it.
    """
    begins = np.append(True, keys[1:] != keys[:-1])
    runs, ordered = begins.cumsum() - 1, np.sort(keys[begins])
    if (ordered[1:] != ordered[:-1]).all():
        return np.asarray(runs)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    pairs = np.sort(groups * _MOST_SUFFIXES + suffixes)
    is_repeated = np.isin(groups, pairs[1:][pairs[1:] == pairs[:-1]] // _MOST_SUFFIXES)
    return np.unique(np.where(is_repeated, runs, runs[firsts][groups]), return_inverse=True)[1]
