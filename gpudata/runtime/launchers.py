"""Which rank this process is, as the launcher that started it says."""

import os
import sys
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

from indexers.errors import warn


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


def local_rank() -> int:
    """This process's number among the ranks of its machine; 0 without a launcher."""
    return next((_number(one.local_rank) for one in _LAUNCHERS if os.environ.get(one.local_rank)), 0)


def rank_and_world_size(shard: Any, shuffled: bool) -> tuple[int, int]:
    """What a loader's `shard=` stands for."""
    match shard:
        case None:
            if shuffled:
                _warn_if_launched()
            return 0, 1
        case str("auto"):
            rank, world_size, by = _launch()
            if rank == 0 and world_size > 1:  # a lone process with a launcher's variables would read a share unnoticed
                print(f"gpudata: splitting the data among {world_size} ranks, from {by}", file=sys.stderr)
            return rank, world_size
        case (Integral(), Integral()):
            return int(shard[0]), int(shard[1])
    raise ValueError(f'shard must be "auto" or (rank, world_size), not {shard!r}')


def _warn_if_launched() -> None:
    with suppress(ValueError):  # variables that make no sense matter only to those who ask for them
        if (launch := _launch()).world_size > 1:
            warn(
                f"this is one of {launch.world_size} ranks, from {launch.by}, but the loader is not sharded: every "
                'rank will read all samples. Pass shard="auto", or shard=(0, 1) if that is what you want',
                UserWarning,
            )


def _launch() -> _Launch:
    for name, rank, world_size, _ in _LAUNCHERS:
        found = [variable for variable in (rank, world_size) if os.environ.get(variable)]
        if len(found) == 2:
            return _Launch(_number(rank), _number(world_size), f"{name}'s {rank} and {world_size}")
        if found not in ([], [_SET_WITHOUT_LAUNCH]):
            raise ValueError(
                f'shard="auto" needs both {rank} and {world_size}, but only {found[0]} is set. '
                "Set both or neither, or pass shard=(rank, world_size)"
            )
    group = sys.modules.get("torch.distributed")  # torch.multiprocessing.spawn sets no variables
    if group is not None and group.is_available() and group.is_initialized():
        return _Launch(group.get_rank(), group.get_world_size(), "torch.distributed")
    return _Launch(0, 1, "no launcher")


def _number(variable: str) -> int:
    if not (text := os.environ[variable].strip()).isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}. Mend it, or unset it")
    return int(text)
