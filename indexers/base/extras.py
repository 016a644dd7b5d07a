"""Libraries that only some users need, which are installed as extras and imported on use."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, subject: str) -> Any:
    """A module, or an ImportError of one line with the command that installs it. `subject` is like "Parquet files"."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{subject} need {error.name or module}: pip install 'gpudata[{extra}]'") from None
