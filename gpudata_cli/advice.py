"""The library's advice, spelled as the flags that follow it."""

import re
import shlex

import click

# Ops have arguments named like other flags, and `--op` takes those as in Python.
_OPTIONS = "on_error|max_errors|split|rows|classes|hdu|on|within|time|missing|last_batch|ragged|threads|processes"
_VALUE = r"""(?:"(?P<text>[^"]*)"|'(?P<quoted>[^']*)'|(?P<number>\d+)\b|True|\[[^\]]*\]|(?=[ ,.:;]|$))"""
_SETTING = re.compile(rf"(?<![\w/(=-])(?P<name>{_OPTIONS})={_VALUE}")
_DECLARATION = re.compile(r"""fields=\{(?:\.\.\., )?["']([^"']+)["']: (?:gd\.(\w+\([^{}]*\))|"([^"]+)")\}""")


def with_flags(text: str, command: click.Command) -> str:
    """The text with `on_error="skip"` as `--on-error skip`, and so on for the options that the command has."""
    options = {option.name: option for option in command.params if isinstance(option, click.Option)}

    def setting(match: re.Match[str]) -> str:
        option = options.get(match["name"])
        if option is None or option.opts[0] in text:  # some messages give both spellings
            return match[0]
        value = match["text"] or match["quoted"] or match["number"]
        return shlex.join([option.opts[0], value]) if value else option.opts[0]

    def declaration(match: re.Match[str]) -> str:
        return shlex.join(["--field", f"{match[1]}={match[2] or match[3]}"])

    spelled = _SETTING.sub(setting, text)
    return _DECLARATION.sub(declaration, spelled) if "fields" in options else spelled
