"""The kit that takes the GPU check to an offline machine. Its wheels here are made up, so nothing is downloaded."""

import ast
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_tests, kit

NEEDS = {
    "astropy": ["PyYAML>=6", "numpy", 'matplotlib; extra == "all"', 'tzdata; sys_platform == "win32"'],
    "nvidia-nvimgcodec-cu13": ['nvidia-nvjpeg; extra == "nvjpeg"', 'nvidia-nvtiff; extra == "nvtiff"'],
    "newcomer": ['its-need; python_version == "3.12"', 'its-extra; extra == "more"', "newcomer"],
}
CODEC = "nvidia/nvimgcodec"
USED = [f"{CODEC}/impl.cpython-312-x86_64.so", f"{CODEC}/extensions/libnvjpeg_ext.so.0", f"{CODEC}/libnvimgcodec.so.0"]
UNUSED = [f"{CODEC}/impl.cpython-313-x86_64.so", f"{CODEC}/extensions/libnvjpeg2k_ext.so.0"]


def download(requirement: Requirement, scratch: Path) -> Path:
    name = canonicalize_name(requirement.name)
    with zipfile.ZipFile(path := scratch / f"{name}.whl", "w") as wheel:
        wheel.writestr("it.dist-info/METADATA", "".join(f"Requires-Dist: {one}\n" for one in NEEDS.get(name, [])))
        for member in USED + UNUSED if "nvimgcodec" in name else [f"{name.replace('-', '_')}.py"]:
            wheel.writestr(member, "")
    return path


@pytest.fixture
def project(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Path:
    """A checkout whose pyproject.toml is ours with one more dependency, and 70 photographs of 1,000 bytes."""
    text = (kit.ROOT / "pyproject.toml").read_text()
    (tmp_path / "pyproject.toml").write_text(text.replace("\ndependencies = [", '\ndependencies = ["newcomer[more]",'))
    for number in range(70):
        (tmp_path / f"{number}.JPEG").write_bytes(bytes(1000))
    monkeypatch.setattr(kit, "ROOT", tmp_path)
    monkeypatch.setattr(kit, "_download", download)
    return tmp_path


def test_it_has_every_dependency_that_the_machine_lacks_and_no_other(project: Path) -> None:
    kit.make(project / "kit", None, 0)
    names = {path.stem for path in project.glob("kit/wheels/*")}
    assert names >= {"newcomer", "its-need", "its-extra", "astropy", "pyyaml", "simplejpeg", "nvidia-nvjpeg"}
    assert not names & {"numpy", "cupy-cuda13x", "matplotlib", "tzdata", "nvidia-nvtiff"}
    with zipfile.ZipFile(project / "kit/wheels/nvidia-nvimgcodec-cu13.whl") as wheel:
        assert wheel.namelist()[1:] == USED


def test_photographs_fill_the_room_and_a_kit_that_is_too_large_leaves_the_old_one(project: Path) -> None:
    kit.make(folder := project / "kit", None, 0)
    beside_wheels = kit.MOST_BYTES - sum(path.stat().st_size for path in folder.glob("wheels/*"))
    kit.make(folder, project, beside_wheels - 66_500)
    with pytest.raises(SystemExit, match="has 10 JPEG photographs that fit"):
        kit.make(folder, project, beside_wheels - 10_000)
    with pytest.raises(SystemExit, match="1 bytes over 55,000,000"):
        kit.make(folder, None, beside_wheels + 1)
    assert len(list(folder.glob("photos/*"))) == 66


def test_the_check_finds_the_kits_packages_after_the_machines(project: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(SystemExit, match=r"there is no kit.*make gpu-kit"):
        kit.check(project / "kit", [])
    kit.make(project / "kit", project, 0)
    monkeypatch.setattr(kit, "PYTHON", "2.7")
    with pytest.raises(SystemExit, match=r"the kit is for Python 2\.7"):
        kit.check(project / "kit", [])
    monkeypatch.setattr(kit, "PYTHON", "{}.{}".format(*sys.version_info))
    monkeypatch.chdir(project)
    (project / "benchmarks").mkdir()
    (project / "benchmarks/__init__.py").touch()
    (project / "benchmarks/gpu.py").write_text(
        "import sys, newcomer\nfrom crc32c import crc32c\nopen('arguments', 'w').write(' '.join(sys.argv[1:]))\nexit(3)"
    )
    assert kit.check(project / "kit", ["tests"]) == 3
    assert (project / "arguments").read_text() == f"--photos {project}/kit/photos tests"


def foreign_imports(paths: list[Path]) -> set[str]:
    """The other projects' modules that importing these files imports, by way of any of ours."""
    found, seen = set(), set()
    while paths:
        if (path := paths.pop()) in seen or not path.exists():
            continue
        seen.add(path)
        for node in ast.parse(path.read_text()).body:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            if isinstance(node, ast.ImportFrom):
                names = [node.module, *(f"{node.module}.{name}" for name in names)]
            for name in names:
                if gpu_tests.is_foreign(name):
                    found.add(name.partition(".")[0])
                else:
                    stem = kit.ROOT.joinpath(*name.split("."))
                    paths += stem.with_suffix(".py"), stem / "__init__.py"
    return found - sys.stdlib_module_names


def test_the_check_and_its_tests_import_nothing_that_the_machine_and_the_kit_both_lack() -> None:
    """If this fails, import the module inside the test that needs it, or add it to the kit."""
    paths = [kit.ROOT / "benchmarks/gpu.py", kit.ROOT / "tests/conftest.py"]
    for place in (gpu_tests.TESTS / name for name in gpu_tests.GPU_TESTS):
        paths += place.glob("*.py") if place.is_dir() else [place, place.with_name("conftest.py")]
    there = kit.ON_THE_MACHINE | {canonicalize_name(one.name) for one in kit.requirements()}
    makers, modules = metadata.packages_distributions(), foreign_imports(paths)
    assert {"astropy", "numpy", "hypothesis"} <= modules
    assert {name for name in modules if not there & set(map(canonicalize_name, makers.get(name, [name])))} == set()
