"""How a flag is declared: its section in --help, and what the Tab key offers for its value."""

from collections.abc import Callable, Iterable
from typing import Any

import click
from click.shell_completion import CompletionItem

Function = Callable[..., None]
Decorator = Callable[[Function], Function]
Completion = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]

COUNT = click.IntRange(min=1)

# The sections that several commands have. They follow a command's own, in this order.
OPS = "Ops"
LOADER = "Loader"
DATA = "Choosing the data"
JOINS = "Joining sources, each given as NAME=SOURCE"
STORAGE = "Indexes and caches"
GENERAL = "General"
SHARED_SECTIONS = (OPS, LOADER, DATA, JOINS, STORAGE, GENERAL)


class Flag(click.Option):
    """An option that --help lists in a section."""

    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section

    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        """What click adds to the help text, without ranges such as [x>=1]."""
        extra = super().get_help_extra(ctx)
        extra.pop("range", None)
        return extra


def flag(spelling: str, text: str, section: str = "Options", *, name: str | None = None, **settings: Any) -> Decorator:
    """A `click.option` for a spelling such as "--seed N". One that names no value is a switch.

    text: its help. name: that of the function's argument, where it is not the flag's. settings: those of click.
    """
    word, _, value = spelling.partition(" ")
    settings |= {"metavar": value} if value else {"is_flag": True}
    return click.option(word, *([name] if name else []), cls=Flag, section=section, help=text, **settings)


def choice(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


def any_path(_ctx: click.Context, _flag: click.Parameter, typed: str) -> list[CompletionItem]:
    """Let the shell complete a path. `click.Path` would also check it, but many of these may be URLs or globs."""
    return [CompletionItem(typed, type="file")]


def any_folder(_ctx: click.Context, _flag: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="dir")]


def any_of(words: Iterable[str]) -> Completion:
    """Offer these words, for a flag that takes others too or has its own message for a wrong one."""
    offered = sorted(words)
    return lambda _ctx, _flag, typed: [CompletionItem(word) for word in offered if word.startswith(typed)]
