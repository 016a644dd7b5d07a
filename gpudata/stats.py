"""`loader.stats()`: where a loader's time has gone so far."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpudata.loader import Loader


def loader_stats(loader: "Loader") -> dict[str, Any]:
    return {"seconds": dict(loader._meter.seconds), **loader._meter.counts}
