"""What an executor runs. A task is small, however large the dataset is."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpudata.datasets.base import Dataset
from gpudata.exporting.feed import Feed
from gpudata.exporting.job import Job, Watch
from gpudata.exporting.planning import Plan, Trial, try_out
from gpudata.exporting.sharing import Shared
from gpudata.exporting.staging import Claim
from gpudata.exporting.target import Target
from gpudata.exporting.verifying import Verifier
from indexers.exports.manifest import Part


def trial_of(feed: Shared[Feed]) -> Trial:
    return try_out(feed())


def checksums_of(target: Target, names: Sequence[str], watch: Watch) -> list[int]:
    found = []
    for name in names:
        watch(0)
        found.append(target.checksum(name))
    return found


@dataclass(frozen=True)
class Tasks:
    feed: Shared[Feed]
    plan: Shared[Plan]
    claim: Claim
    helpers: int

    def write(self, number: int, watch: Watch) -> bytes | None:
        return self._job().write(number, watch)

    def restore(self, number: int, listed: Part, watch: Watch) -> None:
        self._job().restore(number, listed, watch)

    def verify(self, exported: Shared[Dataset], number: int, part: Part, first: int, watch: Watch) -> None:
        Verifier(self._job(), exported()).check(number, part, first, watch)

    def _job(self) -> Job:
        return self.plan().job(self.feed(), self.claim, self.helpers)
