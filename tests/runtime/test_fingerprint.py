"""Which edits to a user's files retire a tunable's rows."""

import importlib
import runpy
import sys

import pytest

import tuned_kernels as kernels

FILES = {
    "mine.py": """
import dataclasses, functools, json, pathlib
import conformance, tuned_kernels as kernels
import package.sizes
from tiles import TILES, lower_case as renamed, SETTINGS, REGISTERED
from starred import *
HERE = pathlib.Path(__file__).parent
CODE = "kernel text"
LOADED = json.loads((HERE / "tiles.txt").read_text())
def helper(x): return x + 1
def unrelated(): return 5
def listed(x): return x * 7
SCALE, LIMIT = (1.5,), 100
TABLE = {"a": functools.partial(listed, 3)}
for n in (21, 22):
    TABLE[n] = n
calls = 0
class Function:
    WIDTH = 61
    @staticmethod
    def forward(x): return x - 9
def make(factor):
    return lambda x: x * factor
scaled = make(31)
def is_narrow(x): return x < 71

@kernels.tunable(
    like="relu", space={"block": [1, 2]}, only=lambda x: is_narrow(x), bound=conformance.ulps(81)
)
def launcher(x, limit=LIMIT, *, block):
    global calls
    import late
    calls += 1
    with open(HERE / "counts.json", "a") as counts:
        print(calls, file=counts)
    TABLE[x] = SCALE, Function.forward(x), (HERE / "csrc" / "kernel.cu").read_text()
    REGISTERED.setdefault(x, x.real)
    found = TILES["m"], renamed[0], SETTINGS.rows, package.sizes.DEEP[0], STAR[0], LOADED["k"]
    return helper(x), CODE, found, scaled(x)  # A comment.

if __name__ == "__main__":
    real, n, x = (1, 2), 99, 98
    launcher(3)
""",
    "tiles.py": """
import dataclasses
from base import BASE
TILES = {"m": 41, "n": BASE}
TILES.update(k=42)
lower_case = [43]
UNUSED = 44
@dataclasses.dataclass
class Settings:
    rows: int
    columns: int = 45
SETTINGS = Settings(46)
REGISTERED = {}
def register(name, size):
    REGISTERED[name] = size
register("wide", 47)
""",
    "base.py": "BASE = 48",
    "starred.py": "STAR = [49]",
    "package/sizes.py": "from package.deep import DEEP",
    "package/deep.py": "DEEP = [51]",
    "late.py": "import later  # Why.",
    "later.py": "SIZE = 52",
    "csrc/kernel.cu": '#include "sizes.cuh"\nint size = 53;',
    "csrc/sizes.cuh": "int tile = 55;",
    "tiles.txt": '{"k": 54}',
}
RETIRING = [
    *(("x + 1", "x + 2"), ("kernel text", "other text"), ("helper(x), CODE", "CODE, helper(x)")),
    *(("(1.5,)", "(2.5,)"), ("x * 7", "x * 8"), ("x - 9", "x - 8"), ('"relu"', '"abs"')),
    *((str(n), "0") for n in (100, 21, 31, 41, 42, 43, 45, 46, 47, 48, 49, 51, 52, 53, 54, 55, 61)),
    ("< 71", "< 72"),
    ("ulps(81)", "ulps(2)"),
]
HARMLESS = [
    *(("A comment.", "Another."), ("Why.", "Because."), ("return 5", "return 6")),
    *(("[1, 2]", "[1, 2, 4]"), ("44", "0"), ("launcher(3)", "launcher(4)"), ("99", "0")),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The launcher, from a fresh copy of the files with one edit."""

    def loaded(old="", new="", *, as_name="mine", run_name=None):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name.replace("mine", as_name)).write_text(text.replace(old, new))
        forget()
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        return runpy.run_path(str(folder / f"{as_name}.py"), run_name=run_name)["launcher"]

    def forget():
        for name in ("package", *(name.removesuffix(".py").replace("/", ".") for name in FILES)):
            sys.modules.pop(name, None)

    yield loaded
    forget()


def hash_of(launcher):
    return launcher.launcher.source_hash("launcher")


@pytest.mark.parametrize(("old", "new"), RETIRING + HARMLESS)
def test_an_edit_to_what_the_launcher_reads_retires_its_rows(load, old, new):
    assert (hash_of(load()) != hash_of(load(old, new))) == ((old, new) in RETIRING)


def test_a_script_that_has_run_finds_the_rows_that_the_tuner_stored(load):
    direct = load("launcher(3)", "launcher(3, block=1); launcher(4, block=2)", run_name="__main__")
    assert hash_of(direct) == hash_of(load())


def test_the_name_of_a_file_does_not_count(load):
    assert hash_of(load()) == hash_of(load(as_name="moved"))


def test_a_raw_kernel_counts_by_its_code_name_and_options():
    def hash_with(*arguments):
        kernel = kernels.RawKernel(*arguments)
        decorate = kernels.tunable(like="relu", space={"block": [1]})
        return hash_of(decorate(lambda x, *, block: kernel(1, block, (x,))))

    kinds = [("code", "a"), ("other code", "a"), ("code", "b"), ("code", "a", ("-DN=2",))]
    hashes = [hash_with(*each) for each in kinds]
    assert (len(set(hashes)), hash_with(*kinds[0])) == (4, hashes[0])


@pytest.mark.parametrize("edited", ["near.cuh", "csrc/far.cuh", "csrc/nested.cuh"])
def test_a_header_that_a_string_includes_counts(edited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "csrc").mkdir()
    for name in ("near.cuh", "csrc/far.cuh", "csrc/nested.cuh"):
        (tmp_path / name).write_text('#include "nested.cuh"')
    code = '#include "near.cuh"\n#include <far.cuh>'

    def launcher(x, *, block):
        kernels.RawKernel(code, "k", ("-Icsrc", f"-DBLOCK={block}"))(1, block, (x,))

    decorate = kernels.tunable(like="relu", space={"block": [1]})
    before = hash_of(decorate(launcher))
    assert hash_of(decorate(launcher)) == before
    (tmp_path / edited).write_text("int edited;")
    assert hash_of(decorate(launcher)) != before


def test_in_a_notebook_other_cells_count_and_their_numbers_do_not():
    def launcher_of(helper, first):
        names = {"__name__": "__main__", "kernels": kernels}
        launcher = "f = kernels.tunable(like='relu', space={'b': [1]})(lambda x, b: helper(x))"
        for number, cell in enumerate([f"def helper(x): return {helper}", launcher], first):
            exec(compile(cell, f"<cell {number}>", "exec"), names)
        return names["f"].home, hash_of(names["f"])

    assert launcher_of("x + 1", 1) == launcher_of("x + 1", 7) != launcher_of("x + 2", 1)
