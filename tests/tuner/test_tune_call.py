"""`kernels.tune`."""

import functools
import io
import re
import threading

import pytest
import torch

import tuned_kernels as kernels
from conformance.engine.worker import Worker
from tuner.measure.checker import Checker
from tuner.search import one_call
from tuner.workloads.catalog import Catalog
from tuning_db import store

X = torch.ones(40)
SCRIPT = """
import torch, triton, triton.language as tl
import conformance, tuned_kernels as kernels

print("started")
FACTOR = tl.constexpr(2)

@triton.jit
def doubled(x):
    return x * FACTOR

@triton.jit
def kernel(x, out, size, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, doubled(tl.load(x + at, mask=at < size)), mask=at < size)

def cases(draw):
    size = draw.size("n", (3, 100), most=100)
    return conformance.call(draw.tensor("x", [size], layout="contiguous"))

spec = conformance.Spec("double", reference=lambda x: 2 * x, cases=cases, dtypes=[torch.float32])
conformance.register(spec)

@kernels.tunable(like="double", space=[triton.Config({"BLOCK": n}) for n in (16, 128, 64)])
def double(x, **meta):
    kernel[(1,)](x, out := torch.empty_like(x), len(x), **meta)
    return out

print("winner", kernels.tune(double, torch.ones(40)).config["BLOCK"])
print("next", kernels.explain(double, torch.ones(41)).source)
"""
# As IPython runs a cell: its text is in no file, and `linecache` has it.
AS_A_CELL = """
import linecache, pathlib
text = pathlib.Path("script.py").read_text()
linecache.cache["<cell 1>"] = len(text), None, text.splitlines(True), "<cell 1>"
exec(compile(text, "<cell 1>", "exec"))
"""


@pytest.mark.slow
def test_a_notebooks_triton_launcher_is_tuned_and_fully_checked(python, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    output = python("-c", AS_A_CELL).stdout
    assert (output.count("started"), output.endswith("winner 128\nnext tuned\n")) == (1, True)
    assert re.search(r"1 wrong,.*\nChecking took .* \d{3} cases", output)


@pytest.fixture(scope="module")
def shared_database(tmp_path_factory):
    return tmp_path_factory.mktemp("tune") / "tuning.db"


@pytest.fixture(scope="module")
def workers():
    started = []
    yield started
    for each in started:
        each.close()


@pytest.fixture
def quick(monkeypatch, workers, shared_database):
    """Workers that start at once, and no drawn cases. Each test has launchers of its own."""
    monkeypatch.setenv("KERNELS_DB", str(shared_database))
    workers += [] if workers else [Worker("tuner.measure.preload")]
    monkeypatch.setattr(one_call, "Worker", lambda preload: Worker(workers[0]))
    monkeypatch.setattr(Checker, "_own_stages", lambda *_: iter(()))
    return shared_database


@pytest.mark.slow
def test_a_crash_costs_one_trial_and_the_next_call_uses_the_winner(quick, monkeypatch):
    ran = []

    @kernels.tunable(
        reference=lambda x, budget: x.relu(),
        inputs={"x": "n", "budget": [5]},
        space={"mode": ["declines", "crashes", "good"]},
    )
    def survivor(x, budget=0, *, mode):
        ran.append(mode)
        if mode == "crashes":
            __import__("ctypes").string_at(0)
        if mode == "declines":
            raise NotImplementedError
        return x.relu()

    with pytest.raises(NotImplementedError):
        survivor(X, budget=5)
    winner = kernels.tune(functools.partial(survivor, budget=5), X, budget=200)
    assert (str(winner), ran) == ("launcher(mode=good) [tuned]", ["declines"])
    survivor(X, budget=5)
    assert ran[1:] == ["good"]
    monkeypatch.setattr(one_call, "Worker", None)
    assert kernels.tune(survivor, X, 5, budget=200) == winner


@pytest.mark.slow
def test_a_raw_kernel_is_tuned_and_then_compiled(quick):
    @functools.cache
    def built():
        return kernels.RawKernel(
            "__global__ void negate(const float* x, float* out, int n) {"
            "  int at = blockIdx.x * blockDim.x + threadIdx.x; if (at < n) out[at] = -x[at]; }",
            "negate",
        )

    @kernels.tunable(reference=torch.neg, inputs={"x": "n"}, space={"threads": [32, 64]})
    def negate(x, blocks=1, *, threads):
        if not x.is_contiguous():
            return negate(x.contiguous(), threads=threads)
        built()(blocks, threads, (x, out := torch.empty_like(x), len(x)))
        return out

    assert kernels.tune(negate, X).config == {"threads": 64}
    graph = torch.compile(lambda x: negate(x) + 3, fullgraph=True, backend="aot_eager")
    assert graph(X).tolist() == [2] * 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"like": "abs"}, r"(?s)no configuration passed.*1 wrong, such as launcher\(a=1\)"),
        ({"like": "relu", "dtypes": [torch.half]}, "it is outside its only= or dtypes="),
        ({"reference": lambda x: x.nothing, "shapes": "n"}, "it is not checkable.*'nothing'"),
    ],
)
def test_with_no_winner_the_error_says_why(quick, claims, message):
    before = store.read(quick)
    with pytest.raises(RuntimeError, match=message):
        kernels.tune(kernels.tunable(space={"a": [1]}, **claims)(lambda x, a: x.relu()), X)
    assert store.read(quick) == before


MODULE = """
import threading, torch, tuned_kernels as kernels
LOCK, FLOOR = threading.Lock(), 0

@kernels.tunable(like="relu", space={"a": [1]})
def imported(x, *, a):
    with LOCK:
        return x.clamp(min=FLOOR)

winner = kernels.tune(imported, torch.ones(8))
"""


@pytest.mark.slow
def test_a_module_that_tunes_as_it_is_imported_is_tuned_once(quick, tmp_path, monkeypatch):
    (tmp_path / "tunes_itself.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    import tunes_itself

    assert tunes_itself.winner.source == "tuned"
    tunes_itself.FLOOR = 0.0
    with pytest.raises(RuntimeError, match="changed since its module was imported"):
        kernels.tune(tunes_itself.imported, X)


def test_a_target_that_calls_tune_starts_no_tuner(tmp_path, database):
    (file := tmp_path / "a_script.py").write_text(MODULE)
    assert (list(Catalog(str(file)).theirs), database.exists()) == (["imported"], False)


def test_what_cannot_be_sent_is_named(monkeypatch):
    monkeypatch.setattr(one_call, "Worker", lambda preload: io.StringIO())
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be sent.*lock.*top level of a module"):
        kernels.tune(kernels.tunable(like="relu", space={"a": [1]})(lambda x, a: lock), X)


@kernels.tunable(like="relu", space={"block": [1]}, only=lambda x: x.ndim == 1)
def relu(x, timeout=None, *, block):
    return x.relu()


@pytest.mark.parametrize(
    ("call", "kwargs", "message"),
    [
        ((torch.relu, X), {}, "relu has nothing to tune"),
        ((kernels.RawKernel("", "scale"), X), {}, "scale is a kernel. Put .* on a function that"),
        (("relu", X), {}, "function must be callable"),
        ((relu, X), {"block": 1}, "block is what relu is tuned over"),
        ((relu, X), {"budget": 0}, "budget must be a positive number"),
        ((relu, X), {"timeout": 3}, r"may be meant for.*partial\(relu, timeout="),
        ((relu,), {}, "the arguments of relu: missing a required argument: 'x'"),
        ((relu, X, {}), {}, "cannot hold a dict"),
        ((relu, X[:0]), {}, "has no work to do"),
        ((relu, X[None]), {}, "outside the launcher's only="),
    ],
)
def test_a_bad_call_is_refused_before_any_work(call, kwargs, message, database):
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.tune(*call, **kwargs)
    assert not database.exists()
