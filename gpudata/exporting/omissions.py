"""What a dataset's sources hold that none of its fields gives: rare features, further HDUs, and what was not chosen."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpudata.datasets.base import Node
from gpudata.datasets.files import Files
from gpudata.datasets.joining import Join
from gpudata.datasets.selection import Selection
from indexers.exports.records import keys_of_fields
from indexers.exports.tables import FolderTable
from indexers.tfrecord.records import RECORD, RecordTable


class Rare(NamedTuple):
    """Records that may have more features than the `known` ones. `wanted` is False if the user chose among them."""

    known: frozenset[str]
    wanted: bool


@dataclass
class Omissions:
    """All by the names that the dataset answers to.

    unchosen: what `fields=` or `hdu=` has left.
    unread: what a format has passed over, such as the pickled members of an npz file.
    hdus: the further HDUs of FITS files, with whether each is an image that every sample has.
    rare: by what stands before "record" in the name of the samples' payloads.
    """

    unchosen: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    hdus: dict[str, bool] = field(default_factory=dict)
    rare: dict[str, Rare] = field(default_factory=dict)

    def add(self, other: "Omissions", prefix: str = "") -> None:
        self.unchosen = list(dict.fromkeys([*self.unchosen, *(prefix + name for name in other.unchosen)]))
        self.unread = list(dict.fromkeys([*self.unread, *(prefix + name for name in other.unread)]))
        for name, readable in other.hdus.items():
            self.hdus[prefix + name] = readable and self.hdus.get(prefix + name, True)
        for start, (known, wanted) in other.rare.items():
            before = self.rare.get(prefix + start, Rare(known, wanted))
            self.rare[prefix + start] = Rare(known | before.known, wanted and before.wanted)


def omissions_of(node: Node) -> Omissions:
    """No sample is read for this."""
    if isinstance(node, Files):
        return _of_files(node)
    found = Omissions()
    prefixes = [f"{part}/" for part in node.parts] if isinstance(node, Join) else [""] * len(node.children())
    for prefix, child in zip(prefixes, node.children(), strict=True):
        found.add(omissions_of(child), prefix)
    return _after_choice(found, node) if isinstance(node, Selection) and node.chosen else found


def _of_files(files: Files) -> Omissions:
    table = files.table
    if isinstance(table, RecordTable):
        known = keys_of_fields(table)
        return Omissions(rare={} if known is None else {"": Rare(known, True)})
    further = table.further_features()
    hdus = {name: readable for name, readable in further.items() if "hdu" in name.split("/")[:-1]}
    found = Omissions(unchosen=list(hdus)) if table.narrowed else Omissions(hdus=hdus)
    found.unread = [name for name in further if name not in hdus]
    if isinstance(table, FolderTable) and table.further is not None and RECORD not in table.features:
        found.rare[""] = Rare(frozenset(), True)
    return found


def _after_choice(found: Omissions, selection: Selection) -> Omissions:
    used = {feature for name in selection.fields for feature in selection.binding(name).features}
    if RECORD in used:  # a payload has it all
        return Omissions()
    unchosen = [
        name for name in (*found.unchosen, *selection.base.fields, *found.hdus, *found.unread) if name not in used
    ]
    rare = {
        start: Rare(known | {name.removeprefix(start) for name in used}, False)
        for start, (known, _) in found.rare.items()
    }
    return Omissions(unchosen, rare=rare)
