"""The `gpudata` command. It imports a subcommand only to run it, so that it starts at once."""

import gc
import importlib
import os
import signal
import sys
import threading
import time
from typing import Any

import click
from click.shell_completion import CompletionItem

from gpudata_cli.command import INTERRUPTED, explained
from indexers.base.errors import suggestion
from indexers.storage.urls import scrub

_SUMMARIES = {
    "index": "Index data, and say what is in it.",
    "bench": "Measure whether input slows training, and what to change.",
    "inspect": "Show fields, samples, statistics and a preview.",
    "export": "Convert data, with ops applied, to another format.",
    "doctor": "Check this machine and this installation.",
}
_COMPLETION = """\b
For completion with the Tab key, add a line to your shell's start-up file:
  ~/.bashrc                    eval "$(_GPUDATA_COMPLETE=bash_source gpudata)"
  ~/.zshrc, after compinit     eval "$(_GPUDATA_COMPLETE=zsh_source gpudata)"
  ~/.config/fish/config.fish   _GPUDATA_COMPLETE=fish_source gpudata | source
"""
_GRACE_SECONDS = 1.5  # after Ctrl-C, for saving what is finished and removing what is not


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"there is no command {scrub(cmd_name)!r}. {suggestion(cmd_name, _SUMMARIES)}")
        with explained(ctx):
            command: click.Command = getattr(importlib.import_module(f"gpudata_cli.{cmd_name}"), cmd_name)
        if not gc.isenabled():
            gc.freeze()  # so that neither later collections nor the exit go through the modules again
            gc.enable()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """The commands and flags that begin so. click's own method would import every command for its summary."""
        names = [CompletionItem(name, help=text) for name, text in _SUMMARIES.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the whole process."""
        _end_soon_after_interrupt()
        gc.disable()  # until the command is imported, which makes many objects and no garbage
        try:
            return self.main(*args, **kwargs)
        except SystemExit as ending:
            if ending.code == INTERRUPTED:  # without waiting for a thread that is compiling
                os._exit(INTERRUPTED)
            raise


def _end_soon_after_interrupt() -> None:
    """End the process soon after Ctrl-C.

    Python sees Ctrl-C only between instructions of the main thread, which may be deep in the compiler.
    """
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)

    def watch() -> None:
        while os.read(signals, 1)[0] != signal.SIGINT:
            pass
        time.sleep(_GRACE_SECONDS)
        print("\nInterrupted.", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, name="gpudata-interrupt", daemon=True).start()


def _show_version(ctx: click.Context, _flag: click.Parameter, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        from gpudata.version import VERSION  # not above, since the package imports NumPy

        click.echo(f"gpudata {VERSION}")
        ctx.exit()


@click.group(cls=_Commands, epilog=_COMPLETION, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_show_version, help="Show the version."
)
def main() -> None:
    """Index, load, augment, measure and convert training data.

    It reads pictures, TFRecord, WebDataset, npy, FITS, HDF5, Zarr, Parquet and CSV. Start with `gpudata index FOLDER`,
    or with `gpudata bench`, which needs no data. `gpudata COMMAND --help` shows a command's examples and flags.
    """
