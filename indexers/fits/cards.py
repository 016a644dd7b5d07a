"""A header that can be edited. Cards that are not touched stay as they are, however odd."""

import re
from collections.abc import Iterable

from indexers.fits.header import CARD, Header, Value


class Cards:
    """Each entry is a card with the CONTINUE cards that follow it."""

    def __init__(self, text: str = "") -> None:
        self.entries: list[str] = []
        for at in range(0, len(text), CARD):
            card = text[at : at + CARD].ljust(CARD)
            if card.startswith("END     "):
                break
            if card.startswith("CONTINUE") and self.entries:
                self.entries[-1] += card
            else:
                self.entries.append(card)

    def __str__(self) -> str:
        return "".join(self.entries) + "END".ljust(CARD)

    def get(self, keyword: str) -> Value:
        return Header("".join(self.entries).encode(), "", None).get(keyword)

    def number(self, keyword: str, default: float) -> float:
        """A ValueError if the card holds something else."""
        value = self.get(keyword)
        return default if value is None else float(value)

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return [match for entry in self.entries if (match := re.fullmatch(pattern, _keyword(entry)))]

    def remove(self, pattern: str) -> None:
        compiled = re.compile(pattern)
        self.entries = [entry for entry in self.entries if not compiled.fullmatch(_keyword(entry))]

    def set(self, keyword: str, value: str | bool | int | float) -> None:
        """In the place of the keyword's card and with its comment, or else at the end."""
        places = [place for place, entry in enumerate(self.entries) if _keyword(entry) == keyword]
        for place in places:
            comment = self.entries[place][:CARD].rpartition("'")[2].partition("/")[2].strip()
            self.entries[place] = _card(keyword, value, comment)
        if not places:
            self.entries.append(_card(keyword, value, ""))

    def inherit(self, entries: Iterable[str]) -> None:
        """Add the cards whose keywords are not here yet, and all commentary."""
        present = {_keyword(entry) for entry in self.entries} - {"COMMENT", "HISTORY"}
        self.entries += [entry for entry in entries if entry.strip() and _keyword(entry) not in present]


def _keyword(entry: str) -> str:
    return (entry.partition("=")[0] if entry.startswith("HIERARCH") else entry[:8]).rstrip().upper()


def _card(keyword: str, value: str | bool | int | float, comment: str) -> str:
    if isinstance(value, str):
        text = f"'{value:8}'".ljust(20)
    else:
        text = ("FT"[value] if isinstance(value, bool) else repr(value).upper()).rjust(20)
    return f"{keyword:8}= {text}{f' / {comment}' if comment else ''}"[:CARD].ljust(CARD)
