"""A web server's folders are pages of links."""

import re
from collections.abc import Callable
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin

from indexers.errors import DataError
from indexers.limits import HEADER_BYTES
from indexers.remote.access import Access, Version
from indexers.remote.objects import whole
from indexers.remote.waiting import gather

_DEEPEST_PAGE, _MOST_PAGES = 16, 100_000  # a web server may follow a loop of links


async def crawl(top: str, start: str, is_wanted: Callable[[str], bool]) -> dict[str, Version]:
    """The wanted files under a folder, whose URL ends in a slash, if their paths in it begin with `start`."""
    found: dict[str, Version] = {}
    level, count = [top], 0
    for _ in range(_DEEPEST_PAGE):
        links = [link for page in await gather(links_on, level) for link in page]
        links = [link for link in links if link.startswith(top + start) and is_wanted(link[len(top) :])]
        folders = {link for link in links if link.endswith("/")}
        files = [link for link in links if link not in folders]
        for name, version in zip(files, await gather(lambda name: Access.to(name).version(), files), strict=True):
            if version:
                found[name] = version
            else:  # some pages leave out a folder's slash
                folders.add(f"{name}/")
        if not (level := sorted(folders)):
            return found
        if (count := count + len(level)) > _MOST_PAGES:
            break
    cause = f"the server's folders go deeper than {_DEEPEST_PAGE} or number over {_MOST_PAGES:,}"
    raise DataError(cause, path=top, advice="Give a narrower folder, or a list of the files' URLs.")


class _Page(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.links: list[str] = []
        self.feed(text)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += (value for name, value in attrs if (tag, name) == ("a", "href") and value)

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """Some versions of Python fail an assertion on an odd one."""
        return self.parse_bogus_comment(i)


async def links_on(folder: str) -> list[str]:
    """What a folder's page links to, directly inside it."""
    page = _Page((await whole(Access.to(folder), HEADER_BYTES)).decode(errors="replace"))
    names, plain = {}, unquote(folder)
    for link in page.links:
        with suppress(ValueError):
            target = urljoin(folder, re.split("[?#]", link)[0])
            last = target.rstrip("/").rpartition("/")[2]
            if unquote(target.rstrip("/").removesuffix(last)) == plain and unquote(last) not in (".", ".."):
                spelt = last if re.search("[%#?/\ufffd]", unquote(last)) else unquote(last)
                names[folder + spelt + "/" * target.endswith("/")] = True
    return list(names)
