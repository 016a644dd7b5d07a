"""What the scans of a source's files come to: its format, and which of the files that failed are damage."""

import os
from collections import Counter

from indexers import formats
from indexers.errors import DataError, warn
from indexers.indexing.scanning import Findings
from indexers.names import is_side_file
from indexers.table import Options


def format_of(paths: list[str], findings: Findings) -> str:
    counts = Counter(entry.kind.format for entry in findings.entries.values())
    if not counts:
        first, *others = (findings.damage[path][0] for path in list(filter(formats.is_named_like_data, paths)) or paths)
        first.others = tuple(others)
        raise first
    if len(counts) > 1:
        examples = {findings.entries[path].kind.format: path for path in reversed(paths) if path in findings.entries}
        found = ", ".join(f"{count:,} {name} (such as {examples[name]})" for name, count in counts.most_common())
        advice = "Choose one with a glob, or open them apart and join them."
        raise DataError(f"the source mixes formats: {found}", advice=advice)
    return next(iter(counts))


def judge_damage(paths: list[str], findings: Findings, name: str, options: Options) -> list[DataError]:
    """A file of no known format is damage if it is named like the data, and is passed over otherwise."""
    if not findings.damage:
        return []
    suffixes = {_suffix(path) for path in findings.entries}
    damage: list[DataError] = []
    empty, strangers = [], []
    for path in paths:
        for error in findings.damage.get(path, ()):
            if not isinstance(error, formats.UnknownContent):
                damage.append(error)
            elif is_side_file(os.path.basename(path)):
                continue
            elif not (formats.is_named_like_data(path) or _suffix(path) in suffixes):
                strangers.append(path)
            elif error.empty and name == "tfrecord":
                empty.append(path)
            else:
                damage.append(error)
    if damage and not options.skip_bad:
        raise damage[0]
    if empty:
        warn(f"{_some(empty)}: an empty shard, with no records. If it should have some, write or copy it again.")
    if strangers:
        warn(f"{_some(strangers)}: passed over, being in no known format. A glob that leaves it out ends this.")
    return damage


def _suffix(path: str) -> str:
    """The suffix without its digits, which differ from shard to shard in "train.0001"."""
    return os.path.splitext(path)[1].lower().rstrip("0123456789")


def _some(paths: list[str]) -> str:
    return paths[0] + (f" (and {len(paths) - 1:,} more)" if paths[1:] else "")
