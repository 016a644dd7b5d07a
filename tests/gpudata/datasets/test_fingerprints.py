"""A fingerprint changes with what a user's code does, and with nothing else."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from gpudata.datasets.fingerprints import fingerprint

# Each defines `fn`, and says X where a 1 or a 2 goes.
PROGRAMS = {
    "constant": "def fn(x): return x + X",
    "nested": "def fn(x): return [(lambda: v + X)() for v in [x]]",
    "set": "def fn(x): return x in {'a', 'b', 'c', X}",
    "default": "def fn(x, by=X): return x + by",
    "keyword": "def fn(x, *, by=X): return x + by",
    "closure": "def make(by): return lambda x: x + by\nfn = make(X)",
    "partial": "import functools, operator\nfn = functools.partial(operator.add, X)",
    "global": "BY = {'by': [X], 'names': {'a', 'b', 'c'}}\ndef fn(x): return x + BY['by'][0]",
    "array": "import numpy as np\nT = np.zeros(5000); T[2500] = X\ndef fn(x): return T[x]",
    "helper": "def inner(x): return x + X\ndef outer(x): return inner(x) if x else outer(1)\nfn = lambda x: outer(x)",
    "decorated": "import functools\n@functools.cache\ndef inner(x): return x + X\ndef fn(x): return inner(x)",
    "pattern": "import re\nP = re.compile('X')\ndef fn(x): return P.match('a')",
    "attribute": "class F:\n def __call__(self, x): return x + self.by\nfn = F(); fn.by = X",
    "slots": "class F:\n __slots__ = ('by',)\n def __call__(self, x): return x + self.by\nfn = F(); fn.by = X",
    "setter": "class F:\n def set(self, by): self.by = by\n def __call__(self, x): return self.by\nfn = F(); fn.set(X)",
    "inherited": "class A:\n def by(self): return X\nclass F(A):\n def __call__(self, x): return self.by()\nfn = F()",
    "class value": "class C: BY = X\ndef fn(x): return x + C.BY",
    "method": "class F:\n def run(self, x):\n  self.last = x\n  return self.by\nf = F(); f.by = X; fn = f.run",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C:\n by: int\nc = C(X)\ndef fn(x): return c.by",
    "dataset": "import gpudata as gd\nds = gd.arrays({'a': [0, X]}).cache()\ndef fn(x): return ds[1]",
    "library": "import numpy as np\nfn = np.vectorize(lambda x: x + X)",
    "path": "import pathlib\nP = pathlib.Path('tables/X')\ndef fn(x): return str(P)",
    "namesake": (
        "import json\nclass F:\n def loads(self, by): self.by = by\n"
        " def __call__(self, x): return json.loads(self.by)\nfn = F(); fn.loads('X')"
    ),
    "counter": "n = 0\ndef fn(x):\n global n\n n += 1\n return X",
    "nonlocal": "def make():\n n = 0\n def fn(x):\n  nonlocal n\n  n += 1\n  return X\n return fn\nfn = make()",
    "log": "seen = []\ndef fn(x):\n seen.append(x)\n return X",
    "memo": "memo = {}\ndef fn(x):\n memo[x] = X\n return memo[x]",
    "tally": "S = {'calls': 0, 'by': X}\ndef fn(x):\n S['calls'] += 1\n return S['by']",
    "lock": "import threading, random\nL, R = threading.Lock(), random.Random()\ndef fn(x):\n with L: R.random() + X",
    "lazy": (
        "class F:\n def __init__(self): self.by, self.table, self.calls, self.seen = X, None, 0, {}\n"
        " def load(self): self.table = object(), id(self)\n"
        " def __call__(self, x):\n  self.load(); self.calls += 1; self.seen[x] = 1\n  return self.by\nfn = F()"
    ),
}


def defined(program: str, number: int = 1) -> Any:
    scope: dict[str, Any] = {"__name__": "__main__"}
    exec(compile(program.replace("X", str(number)), "/home/someone/train.py", "exec"), scope)
    return scope["fn"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_change_is_noticed_but_not_use_or_layout(name: str) -> None:
    function = defined(PROGRAMS[name])
    before = fingerprint(function)
    assert fingerprint(defined(PROGRAMS[name], 2)) != before
    function(3)
    assert fingerprint(function) == before
    assert fingerprint(defined(f"# moved down\n\nunrelated = 5\n{PROGRAMS[name]}")) == before


def test_fingerprints_are_equal_in_another_process() -> None:
    script = f"import {__name__} as t; print(*(t.fingerprint(t.defined(one)) for one in t.PROGRAMS.values()))"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert dict(zip(PROGRAMS, printed, strict=True)) == {n: fingerprint(defined(p)) for n, p in PROGRAMS.items()}


@pytest.mark.parametrize(
    "program",
    [
        "import own_helpers\ndef fn(x): return own_helpers.clean(x)",
        "from own_helpers import clean\ndef fn(x): return clean(x)",
        "def fn(x):\n from own_helpers import clean\n return clean(x)",
    ],
)
def test_helpers_in_another_file_count(program: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in ("BY = 1", "BY = 1; unused = 2", "BY = 20"):
        (tmp_path / "own_helpers.py").write_text(f"{text}\ndef clean(x): return x + BY")
        found.append(fingerprint(defined(program)))
        del sys.modules["own_helpers"]
    assert found[0] == found[1] != found[2]


def test_values_that_look_alike_differ() -> None:
    zeros = np.zeros(4, "u1")
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: None}, [[1], []], [[], [1]], None, np.int8(1), np.int16(1)]
    values += [zeros, zeros.reshape(2, 2), zeros.view("i1"), np.ma.array(zeros, mask=[0, 1, 0, 0])]
    assert len(set(map(fingerprint, values))) == len(values)
