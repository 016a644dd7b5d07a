"""A real Dask scheduler and its workers, each a process on loopback. Run as a script, this is one of them."""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

LOOPBACK = "127.0.0.1"
ROOT = Path(__file__).parents[2]


class Nodes:
    """They have the variables that this process has now, and end with the `with` block or with us."""

    def __init__(self, workers=2, threads=1):
        self._wanted, self._threads, self.workers = workers, threads, []
        self._variables = {name: value for name, value in os.environ.items() if not name.startswith("DASK_")}

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="dask-")
        self.scheduler = self._start()
        try:
            # They import while the scheduler does, and are then told where it is.
            self.workers = [self._start(self._threads) for _ in range(self._wanted)]
            self.address = _answer_of(self.scheduler)
            self._join(self.workers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in [*self.workers, self.scheduler]:
            with process:
                process.kill()
        self._folder.cleanup()

    def add_worker(self, **variables):
        self.workers.append(self._start(self._threads, **variables))
        self._join(self.workers[-1:])
        return self.workers[-1]

    def replace_the_dead(self):
        """And count them."""
        dead = [worker for worker in self.workers if worker.poll() is not None]
        for worker in dead:
            with worker:
                self.workers.remove(worker)
            self.add_worker()
        return len(dead)

    def _start(self, *arguments, **variables):
        variables = {"PYTHONPATH": str(ROOT), "TMPDIR": self._folder.name, **variables}
        return subprocess.Popen(
            [sys.executable, "-P", __file__, *map(str, arguments)],
            env=self._variables | variables,
            cwd=self._folder.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def _join(self, workers):
        for worker in workers:
            print(self.address, file=worker.stdin, flush=True)
        for worker in workers:
            _answer_of(worker)


def _answer_of(process):
    if not (line := process.stdout.readline()):
        raise RuntimeError("a Dask process ended as it started")
    return line.strip()


def _refuse_other_hosts(event, arguments):
    """Without a host, Dask would learn its own address by connecting a socket to a public one."""
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        address = arguments[1]
        if isinstance(address, tuple) and address[0] not in (LOOPBACK, "::1"):
            raise RuntimeError(f"the tests use loopback only, not {address}")


async def _serve(threads):
    from distributed import Scheduler, Worker

    place = {"host": LOOPBACK, "port": 0, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
    if threads:
        node = Worker(sys.stdin.readline().strip(), nthreads=threads, memory_limit=0, death_timeout=60, **place)
    else:
        node = Scheduler(**place)
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    async with node:
        print(node.address, flush=True)
        await node.finished()


if __name__ == "__main__":
    sys.addaudithook(_refuse_other_hosts)
    os.environ["DASK_LOGGING__DISTRIBUTED"] = "error"
    asyncio.run(_serve(int(sys.argv[1]) if sys.argv[1:] else 0))
    os._exit(0)
