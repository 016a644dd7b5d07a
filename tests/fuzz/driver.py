"""Seeded mutation fuzzing: `python -m tests.fuzz.driver TARGET... --seconds N`. Only a DataError may come out.

Every module of this folder may have `TARGETS`, a dict of names to `Target`. A target's name here is `module.name`;
a module's name stands for all of its targets.
"""

import argparse
import importlib
import itertools
import os
import pkgutil
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from indexers.base.errors import DataError, DataWarning

EDGES = [0, 1, 2, 127, 128, 255, 256, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]


@dataclass(frozen=True)
class Target:
    """seeds: makes valid inputs. run: parses one input, given a scratch folder. repair: mends a mutant's checksums."""

    seeds: Callable[[], Sequence[bytes]]
    run: Callable[[bytes, Path], object]
    repair: Callable[[bytes], bytes] | None = None


def modules():
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    return [name for name in names if name != "driver" and not name.startswith("test_")]


def targets(name):
    module, _, only = name.partition(".")
    found = importlib.import_module(f"tests.fuzz.{module}").TARGETS
    return {f"{module}.{key}": found[key] for key in ([only] if only else found)}


def mutate(data, seeds, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at, span = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 32])
        match rng.randrange(9):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 2 if at < len(data):
                data[at] = (data[at] + rng.randint(-4, 4)) % 256
            case 3:
                data[at : at + span] = rng.randbytes(span)
            case 4:
                width = rng.choice([1, 2, 4, 8])
                data[at : at + width] = (rng.choice(EDGES) % 256**width).to_bytes(width, rng.choice(["little", "big"]))
            case 5:
                digits = str(rng.choice(EDGES) * rng.choice([1, -1])).encode()
                data[at : at + len(digits)] = digits
            case 6:
                other = rng.choice(seeds)
                start = rng.randrange(len(other) + 1)
                data[at : at + rng.choice([0, span])] = other[start : start + span]
            case 7:
                del data[at : at + span]
            case 8:
                del data[at:]
    return bytes(data)


def fuzz(name, target, seed, seconds, runs):
    """Whether every mutant was read or refused. The first that was not is kept in the temporary folder."""
    rng, seeds, refused = random.Random(f"{name} {seed}"), list(target.seeds()), 0
    with tempfile.TemporaryDirectory() as folder:
        for data in seeds:  # they must be valid, and this compiles before the clock starts
            target.run(data, Path(folder))
        deadline = time.monotonic() + seconds
        for done in itertools.count(1):
            data = mutate(rng.choice(seeds), seeds, rng)
            if target.repair and rng.random() < 0.9:
                data = target.repair(data)
            try:
                target.run(data, Path(folder))
            except DataError:
                refused += 1
            except Exception:
                traceback.print_exc()
                with tempfile.NamedTemporaryFile(prefix=f"{name}-", delete=False) as kept:
                    kept.write(data)
                print(f"{name}: run {done} of seed {seed} failed; its input is in {kept.name}")
                return False
            if done == runs or time.monotonic() > deadline:
                break
    print(f"{name}: {done} runs, {refused} refused")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=modules(), metavar="TARGET")
    parser.add_argument("--seconds", type=float, default=10, help="for each target")
    parser.add_argument("--runs", type=int, help="stop each target after this many inputs")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["NUMBA_BOUNDSCHECK"] = "1"  # before a target imports numba
    warnings.simplefilter("ignore", DataWarning)
    chosen = [item for name in args.targets for item in targets(name).items()]
    passed = [fuzz(name, target, args.seed, args.seconds, args.runs) for name, target in chosen]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
