"""Run a case: start each contestant once, then wake them in turn. The others are stopped, and so use no CPU."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.environments import OWN_PACKAGES, PEER_PACKAGES, Environments, Failure, last_line
from benchmarks.rules import Case, Contestant
from benchmarks.workloads import THREADS

_PATIENCE_SECONDS = 300
_WARM_UP_WINDOWS = 3  # PyTorch's DataLoader takes about five seconds to reach its full rate
_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "CUDA_VISIBLE_DEVICES": "",
    # TensorFlow would otherwise look for a cloud's metadata server.
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# glibc then keeps freed batches, which saves faulting their pages in again.
_TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_TOP_PAD_": str(2**28)}


def run(case: Case, data: Path, work: Path, environments: Environments, rounds: int, seconds: float) -> dict[str, Any]:
    """The case's record: for each contestant its rounds, or why it has none."""
    rounds = min(rounds, case.most_rounds or rounds)
    (logs := work / "logs").mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        runners = []
        for number, contestant in enumerate(case.contestants):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="scratch-", dir=work)))
            runners.append(_Runner(contestant, scratch, logs / f"{case.name}-{number}.log"))
            stack.callback(runners[-1].close)
            runners[-1].launch(environments)
        _load_page_cache([data / name for name in case.data])
        starters = ThreadPoolExecutor(THREADS)
        stack.callback(starters.shutdown, wait=False, cancel_futures=True)
        list(starters.map(lambda runner: runner.prepare(case, data), runners))
        os.sync()
        for runner in runners if case.batch else []:
            runner.play(_WARM_UP_WINDOWS * seconds, warm_up=True)
        for number in range(rounds):
            for runner in reversed(runners) if number % 2 else runners:
                runner.play(seconds)
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": machine.hardware(),
        "window_seconds": seconds if case.batch else None,
        "contestants": {runner.contestant.name: runner.record for runner in runners},
    }


def _load_page_cache(sources: list[Path]) -> None:
    buffer = bytearray(2**22)
    for path in (path for source in sources for path in [source, *source.rglob("*")] if path.is_file()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


class _Runner:
    """A contestant's process group. After a failure, which goes into `record`, it does nothing more."""

    def __init__(self, contestant: Contestant, scratch: Path, log: Path) -> None:
        self.contestant, self._scratch, self._log = contestant, scratch, log
        self.record: dict[str, Any] = {"rounds": []}
        self._process: subprocess.Popen[str] | None = None

    def launch(self, environments: Environments) -> None:
        variables = os.environ | _VARIABLES | {"GPUDATA_INDEX_DIR": str(self._scratch / "index")}
        variables |= _TUNED_MALLOC if self.contestant.tuned_malloc else {}
        with self._noting_failure(), self._log.open("w") as log:
            self._process = subprocess.Popen(
                [environments.python(self.contestant.environment), "-m", "benchmarks.contestant"],
                cwd=Path(__file__).parent.parent,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                process_group=0,
            )

    def prepare(self, case: Case, data: Path) -> None:
        if self._process is None:
            return
        request = {
            "entry": self.contestant.entry,
            "options": self.contestant.options,
            "packages": PEER_PACKAGES.get(self.contestant.environment, OWN_PACKAGES),
            "data": str(data / case.within),
            "scratch": str(self._scratch),
        }
        with self._noting_failure():
            self.record |= self._ask(self._process, request)
            if case.batch and not case.batch.matches(**self.record["batch"]):
                raise Failure(f"its batch is {self.record['batch']}, and the case's is {case.batch}")

    def play(self, seconds: float, *, warm_up: bool = False) -> None:
        if self._process is None:
            return
        with self._noting_failure():
            before = machine.clocks(self._process.pid)
            figures = self._ask(self._process, {"seconds": seconds, "lead_in": not warm_up})
            wall, own, everyone = (b - a for a, b in zip(before, machine.clocks(self._process.pid), strict=True))
            load = {"cores": round(own / wall, 2), "other_cores": round(max(everyone - own, 0) / wall, 2)}
            self.record["rounds"] += [] if warm_up else [figures | load]

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                os.killpg(process.pid, signal.SIGKILL)

    def _ask(self, process: "subprocess.Popen[str]", request: object) -> dict[str, Any]:
        assert process.stdin is not None
        assert process.stdout is not None
        os.killpg(process.pid, signal.SIGCONT)
        with suppress(BrokenPipeError):  # its log says why
            print(json.dumps(request), file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], _PATIENCE_SECONDS)[0]:
            raise Failure(f"gave no answer in {_PATIENCE_SECONDS} s")
        line = process.stdout.readline()
        os.killpg(process.pid, signal.SIGSTOP)
        answer: dict[str, Any] = json.loads(line) if line else {"error": last_line(self._log.read_text())}
        if "error" in answer:
            raise Failure(f"did not run: {answer['error']}")
        return answer

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (Failure, OSError) as failure:
            self.record["error"] = str(failure)
            print(f"  {self.contestant.name} {failure} (log: {self._log})", file=sys.stderr)
            self.close()
