"""`python -m benchmarks.compare`: gpudata beside its peers, on the same data in one run."""

import sys
import time
from fnmatch import fnmatch
from pathlib import Path

import click

from benchmarks import chart, contest, machine, results, table
from benchmarks.cases import CASES
from benchmarks.data import make
from benchmarks.environments import PEER_PACKAGES, Environments
from benchmarks.rules import Case

_HERE = Path(__file__).parent
_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def _cases(_context: click.Context, _parameter: click.Parameter, patterns: tuple[str, ...]) -> list[Case]:
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in CASES):
            raise click.BadParameter(f"{pattern!r} is none of {', '.join(CASES)}")
    return [case for name, case in CASES.items() if any(fnmatch(name, pattern) for pattern in patterns or ["*"])]


def _pythons(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    pythons = {}
    for group, _, python in (pair.partition("=") for pair in pairs):
        if group not in PEER_PACKAGES or not Path(python).is_file():
            raise click.BadParameter(f"give one of {', '.join(PEER_PACKAGES)}, then = and the path of a Python")
        pythons[group] = str(Path(python).absolute())  # a link that is followed would leave its environment
    return pythons


@click.command(epilog=f"Cases: {', '.join(CASES)}.", context_settings={"show_default": True})
@click.argument("cases", metavar="[CASE]...", nargs=-1, callback=_cases)
@click.option("--photos", type=_FOLDER, envvar="GPUDATA_PHOTOS", help="JPEG photographs to make the data from.")
@click.option("--work", type=_FOLDER, default=_HERE.parent / "build" / "compare", help="For environments and logs.")
@click.option("--data", type=_FOLDER, show_default="WORK/data", help="Where the data is, or is to be made.")
@click.option("--out", type=_FOLDER, default=_HERE / "results", help="For the results, tables and chart.")
@click.option("--rounds", type=click.IntRange(1), default=7, help="Turns of each contestant; long jobs take fewer.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=2.0, help="Length of a timed window.")
@click.option("--env", metavar="NAME=PYTHON", multiple=True, callback=_pythons, help="Use this, and install nothing.")
def main(
    cases: list[Case],
    photos: Path | None,
    work: Path,
    data: Path | None,
    out: Path,
    rounds: int,
    seconds: float,
    env: dict[str, str],
) -> None:
    """Run the cases, by default all. A CASE may be a pattern such as 'fits*'. Results of other cases are kept."""
    data, environments, path = data or work / "data", Environments(work / "envs", env), out / "compare.json"
    try:
        records = results.load(path)
        make((name for case in cases for name in case.data), data, photos)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    out.mkdir(parents=True, exist_ok=True)
    machine.keep_to_cores()
    for case in cases:
        print(f"{case.name} ...", file=sys.stderr)
        start = time.monotonic()
        records[case.name] = contest.run(case, data, work, environments, rounds, seconds)
        results.save(records, path)
        print(f"{case.name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    (out / "compare.md").write_text(table.everything(records))
    (out / "summary.md").write_text(table.summary(records))
    chart.draw(records, out / "compare.png")
    print(table.everything(records), table.summary(records), sep="\n")
    sys.exit(any(results.failure(records[case.name], *case.contestants) for case in cases))


if __name__ == "__main__":
    main()
