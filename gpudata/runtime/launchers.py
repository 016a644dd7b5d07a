"""Finding this process's share of the data, from its rank and its number among a DataLoader's workers."""

import os
import sys
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple


class _Launcher(NamedTuple):
    """A launcher's name, and those of its environment variables."""

    name: str
    rank: str
    world_size: str
    local_rank: str


# In this order, since torchrun under srun inherits srun's count of launchers.
_LAUNCHERS = (
    _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    _Launcher("Horovod", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK"),
    _Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Launcher("PMI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    _Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_SET_WITHOUT_LAUNCH = "SLURM_PROCID"  # in a batch script and in salloc's shell too


class _Launch(NamedTuple):
    rank: int
    world_size: int
    by: str


_ALONE = _Launch(0, 1, "no launcher")


def local_rank() -> int:
    """This process's number among the ranks of its machine; 0 without a launcher."""
    group = _group()
    for launcher in _LAUNCHERS:
        launched = os.environ.get(launcher.world_size, "").strip()
        is_inherited = group is not None and launched not in ("", str(group.world_size))  # by ranks that it spawned
        if os.environ.get(launcher.local_rank) and not is_inherited:
            return _number(launcher.local_rank)
    return 0


def rank_and_world_size(shard: Any, shuffled: bool) -> tuple[int, int]:
    """The rank and the world size that `shard=` stands for. Each worker of a DataLoader counts as a rank."""
    worker, workers = _worker_and_count()
    match shard:
        case None:
            _check_alone(shuffled, workers)
            return 0, 1
        case str("auto"):
            rank, world_size, by = _ALONE if _awaits_group() and not _worker_info() else _launch()
            # A lone process with a launcher's variables would read a share unnoticed.
            if rank == worker == 0 and world_size > 1:
                print(f"gpudata: splitting the data among {world_size} ranks, from {by}", file=sys.stderr)
            return rank * workers + worker, world_size * workers
        case (Integral(), Integral()):
            rank, world_size = int(shard[0]), int(shard[1])
            _check_own_share(rank, world_size, worker, workers)
            return rank, world_size
    raise ValueError(f'shard must be "auto" or (rank, world_size), not {shard!r}')


def is_outdated(shard: Any, resolved: tuple[int, int], shuffled: bool) -> bool:
    """Whether `shard=` no longer stands for `resolved`, because the ranks have formed a group in the meantime.

    Lightning forms its group within `fit`, after the user has made the loaders.
    """
    follows_ranks = isinstance(shard, str) or (shard is None and shuffled)
    if not follows_ranks or _worker_info() or (group := _group()) is None:
        return False
    return (group.rank, group.world_size) != resolved


def check_known(shard: Any) -> None:
    """Raise if `shard="auto"` is waiting for a process group, and Lightning is not there to form one."""
    if isinstance(shard, str) and _awaits_group() and not {"lightning", "lightning_fabric"} & sys.modules.keys():
        _launch()


def seed_of_workers(shard: Any, resolved: tuple[int, int]) -> int | None:
    """The seed that a DataLoader draws anew for each pass, if the data is split among its workers alone."""
    info = _worker_info()
    if info is None or not isinstance(shard, str) or resolved[1] != info.num_workers:
        return None
    return int(info.seed - info.id)


def _check_alone(shuffled: bool, workers: int) -> None:
    """Raise if a loader without `shard=` would give the same batches as those of other workers or ranks."""
    if workers > 1:
        raise ValueError(
            f"this is one of {workers} workers of a DataLoader, and each would read all samples. Pass "
            'shard="auto" to split them, or shard=(0, 1) if each worker has data of its own'
        )
    launch = _ALONE
    with suppress(ValueError):  # variables that make no sense matter only to those who ask for them
        launch = _launch()
    if shuffled and launch.world_size > 1:
        raise ValueError(
            f"this is one of {launch.world_size} ranks, from {launch.by}, and each would train on the same batches. "
            'Pass shard="auto" to split the samples, or shard=(0, 1) if this loader is meant to read them all'
        )


def _check_own_share(rank: int, world_size: int, worker: int, workers: int) -> None:
    """Raise unless a given shard counts a DataLoader's workers: within each rank, or the ranks within each worker."""
    if workers == 1 or world_size <= 1:
        return
    if world_size % workers or worker not in (rank % workers, rank * workers // world_size):
        raise ValueError(
            f"shard={rank, world_size} leaves out that this is worker {worker} of {workers} in a DataLoader, so the "
            f'workers would repeat each other. Pass shard="auto", or (rank * {workers} + worker_info.id, '
            f"world_size * {workers})"
        )


def _launch() -> _Launch:
    if (group := _group()) is not None:
        return group
    for name, rank, world_size, _ in _LAUNCHERS:
        found = [variable for variable in (rank, world_size) if os.environ.get(variable)]
        if len(found) == 2:
            return _Launch(_number(rank), _number(world_size), f"{name}'s {rank} and {world_size}")
        if found not in ([], [_SET_WITHOUT_LAUNCH]):
            raise ValueError(
                f'shard="auto" needs both {rank} and {world_size}, but only {found[0]} is set. '
                "Set both or neither, initialise torch.distributed first, or pass shard=(rank, world_size)"
            )
    return _ALONE


def _group() -> _Launch | None:
    group = sys.modules.get("torch.distributed")
    if group is None or not group.is_available() or not group.is_initialized():
        return None
    return _Launch(group.get_rank(), group.get_world_size(), "torch.distributed")


def _awaits_group() -> bool:
    """Whether this process will learn its rank only from the group, since Lightning's launcher sets no RANK."""
    return "NODE_RANK" in os.environ and "WORLD_SIZE" in os.environ and "RANK" not in os.environ and not _group()


def _worker_and_count() -> tuple[int, int]:
    info = _worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def _worker_info() -> Any:
    """torch's record of this DataLoader worker, if it reads an IterableDataset. torch splits other datasets itself."""
    data = sys.modules.get("torch.utils.data")
    info = None if data is None else data.get_worker_info()
    return info if data is not None and info is not None and isinstance(info.dataset, data.IterableDataset) else None


def _number(variable: str) -> int:
    if not (text := os.environ[variable].strip()).isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}. Correct it, or unset it")
    return int(text)
