"""The kit with which the GPU check runs on an offline machine, in a checkout that was never installed.

`make` gathers it into the folder gpu-kit/, and needs pip and a network. `check` unpacks it into a temporary folder and
runs the check, to which it passes other arguments on. It installs nothing, and the machine's own packages come first.

The machine must have x86-64 Linux, Python 3.12, CuPy for CUDA 13, numba, NumPy, Pillow, click, tqdm, cloudpickle,
pytest, hypothesis and scipy. torch, torchvision and JAX add their cases. The kit has every other dependency in
pyproject.toml, nvImageCodec, nvJPEG, pytest-xdist and up to 20 MB of photographs. It is refused if it would pass 55 MB
together with the project's tree.

The module imports none of the project, whose dependencies may be in the kit alone.
"""

import argparse
import email
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.workloads import PICTURE_BATCH, photographs

ROOT = Path(__file__).parents[1]
KIT = ROOT / "gpu-kit"
MOST_BYTES = 55_000_000  # of the kit and the project's tree together

PYTHON, CUDA_EXTRA = "3.12", "cuda13"
# What the machine must have, and on the last line what those bring with them.
ON_THE_MACHINE = {
    *("click", "cloudpickle", "cupy-cuda13x", "hypothesis", "jax", "numba", "numpy", "pillow", "pytest", "scipy"),
    *("torch", "torchvision", "tqdm"),
    *("cuda-toolkit", "llvmlite", "ml-dtypes", "packaging", "pluggy"),
}
_FOR_THE_CHECK = ("pytest-xdist", "nvidia-nvjpeg>=13.2")
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 35)))
_MARKERS = {
    "python_version": PYTHON,
    "python_full_version": f"{PYTHON}.0",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
}
_PYTHON_TAG = f".cpython-{PYTHON.replace('.', '')}-"
_PHOTO_BYTES = 20_000_000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("make").add_argument("--photos", type=Path, help="a folder of JPEG photographs")
    commands.add_parser("check", add_help=False)
    options, others = parser.parse_known_args()
    if options.command == "check":
        return check(KIT, others)
    parser.parse_args()  # which refuses the others
    make(KIT, options.photos, _tree_bytes())
    return 0


def make(kit: Path, photos: Path | None, tree_bytes: int) -> None:
    """Gather the wheels, and as many photographs as fit. An earlier kit stays until the new one is whole."""
    with tempfile.TemporaryDirectory() as scratch:
        new = Path(scratch, "kit")
        (new / "wheels").mkdir(parents=True)
        for wheel in gathered(requirements(), lambda wanted: _download(wanted, Path(scratch))):
            slim(wheel, new / "wheels" / wheel.name)
        room = MOST_BYTES - tree_bytes - _bytes_in(new)
        if room < 0:
            sys.exit(
                f"error: the wheels and the tree are {-room:,} bytes over {MOST_BYTES:,}. Leave more out in `slim`"
            )
        if photos is not None:
            _copy_photos(photos, new / "photos", min(room, _PHOTO_BYTES))
        shutil.rmtree(kit, ignore_errors=True)
        shutil.copytree(new, kit)
    counts = f"{len(list(kit.glob('wheels/*')))} wheels and {len(list(kit.glob('photos/*')))} photographs"
    print(f"{kit} has {counts}: {(_bytes_in(kit) + tree_bytes) / 1e6:.1f} MB with the project's tree.")
    print("On the machine with the GPU, run: python -m benchmarks.kit check")


def check(kit: Path, arguments: list[str]) -> int:
    """The status of `benchmarks.gpu`, run with the kit's packages and photographs. Nothing is installed."""
    wheels = sorted(kit.glob("wheels/*.whl"))
    if not wheels:
        sys.exit(f"error: there is no kit in {kit}. Run `make gpu-kit` where there is a network, and bring it along")
    if (found := "{}.{}".format(*sys.version_info)) != PYTHON:
        sys.exit(f"error: the kit is for Python {PYTHON}, and this is {found}. Run it with python{PYTHON}")
    photos = ["--photos", str(kit / "photos")] if (kit / "photos").exists() else []
    with tempfile.TemporaryDirectory() as site:
        for wheel in wheels:
            shutil.unpack_archive(wheel, site, "zip")
        # The kit comes last, or its folder nvidia/cu13 would be the first place where JAX looks for CUDA's libraries.
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path, site])}
        return subprocess.run([sys.executable, "-m", "benchmarks.gpu", *photos, *arguments], env=variables).returncode


def requirements() -> list[Requirement]:
    """What the check needs directly. It follows pyproject.toml, so a new dependency joins the kit by itself."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*_FOR_THE_CHECK, *project["dependencies"], *project["optional-dependencies"][CUDA_EXTRA]]
    return _applying([Requirement(line) for line in lines], set())


def gathered(wanted: list[Requirement], download: Callable[[Requirement], Path]) -> list[Path]:
    """The wheels of these requirements and of theirs in turn, except those that the machine has."""
    wheels: dict[str, Path] = {}
    waiting, seen = list(wanted), set()
    while waiting:
        requirement = waiting.pop(0)
        name = canonicalize_name(requirement.name)
        if name not in ON_THE_MACHINE and str(requirement) not in seen:
            seen.add(str(requirement))
            wheels[name] = wheels.get(name) or download(requirement)
            waiting += _applying(_needs_of(wheels[name]), requirement.extras)
    return list(wheels.values())


def slim(wheel: Path, target: Path) -> None:
    """Copy a wheel without what the check never loads."""
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(target, "w") as copy:
        for member in source.infolist():
            if not _is_unused(member.filename):
                copy.writestr(member, source.read(member))


def _is_unused(name: str) -> bool:
    """Whether a file is for another Python, or nvImageCodec's for another format."""
    other_python = ".cpython-" in name and _PYTHON_TAG not in name
    other_format = fnmatch(name, "nvidia/nvimgcodec/extensions/lib*") and not fnmatch(name, "*jpeg_*ext.so*")
    return other_python or other_format


def _applying(found: list[Requirement], extras: set[str]) -> list[Requirement]:
    """Those whose markers hold on the machine."""
    settings = [_MARKERS | {"extra": extra} for extra in ("", *extras)]
    return [one for one in found if one.marker is None or any(map(one.marker.evaluate, settings))]


def _needs_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = min((name for name in archive.namelist() if name.endswith(".dist-info/METADATA")), key=len)
        metadata = email.message_from_bytes(archive.read(name))
    return [Requirement(line) for line in metadata.get_all("Requires-Dist", [])]


def _download(requirement: Requirement, scratch: Path) -> Path:
    folder, wanted = scratch / "downloads" / requirement.name, f"{requirement.name}{requirement.specifier}"
    options = f"download --quiet --no-deps --only-binary=:all: --python-version={PYTHON}".split()
    platforms = [f"--platform={platform}" for platform in _PLATFORMS]
    if subprocess.run([sys.executable, "-m", "pip", *options, *platforms, f"--dest={folder}", wanted]).returncode:
        sys.exit(f"error: pip could not get a wheel of {wanted} for Python {PYTHON} on x86-64 Linux")
    return next(folder.iterdir())


def _copy_photos(source: Path, target: Path, room: int) -> None:
    chosen = []
    for path in photographs(source):
        if path.stat().st_size <= room:
            chosen.append(path)
            room -= path.stat().st_size
    if len(chosen) < PICTURE_BATCH:
        cause = f"{source} has {len(chosen)} JPEG photographs that fit in the kit, and the check needs {PICTURE_BATCH}"
        sys.exit(f"error: {cause}. Give a folder of more or smaller ones, or none to have pictures generated")
    target.mkdir()
    for path in chosen:
        shutil.copyfile(path, target / path.name)


def _tree_bytes() -> int:
    """The size of the files that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    paths = [ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0")]
    return sum(path.stat().st_size for path in paths if path.is_file())


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


if __name__ == "__main__":
    sys.exit(main())
