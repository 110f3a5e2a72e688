import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from conformance.engine import shrink
from conformance.pytest_support.suites import Settings
from tuned_kernels.integration.patching import swaps
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.registry import DECLARED, OPERATIONS, _namesakes

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Tests run side by side, where torch's spinning threads would only hold each other up.
torch.set_num_threads(1)
# PyTorch is the right answer in many tests, and on some CPUs oneDNN's is wrong.
# See docs/reference/bounds.md.
torch.backends.mkldnn.enabled = False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def device(request):
    return Settings.of(request.config).device


@pytest.fixture
def synchronous(monkeypatch):
    """For a test of bad indices, which on a GPU would otherwise end the CUDA context."""
    monkeypatch.setenv("KERNELS_SYNC", "1")


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    """Each test has a database of its own, which starts missing."""
    path = tmp_path / "tuning.db"
    monkeypatch.setenv("KERNELS_DB", str(path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(_import_path()))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("COLUMNS", raising=False)
    # What a failure is shrunk to must not depend on how busy the machine is.
    monkeypatch.setattr(shrink, "_SHRINKING_SECONDS", 120)
    monkeypatch.setattr(shrink, "_EXPLAINING_SECONDS", 120)
    monkeypatch.setitem(swaps.LEAST_BYTES, "cuda", 0)  # The tests' models are tiny.
    for op in OPS.values():
        op.forget_plans()
    return path


@pytest.fixture(autouse=True)
def _seeded():
    """Or a test's weights and inputs would depend on the process, and on the tests before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_formulas_left():
    """Other tests go through all the operations, and expect only the built-in ones."""
    known = set(OPS)
    yield
    for name in [name for name in OPS.keys() - known if not OPS[name].is_built_in]:
        del OPS[name]
        OPERATIONS.pop(name, None)
        DECLARED.pop(name, None)
        _namesakes.pop(name, None)


def _import_path():
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [ROOT, ROOT / "kernels", ROOT / "db", *map(Path, filter(None, inherited))]
    return [str(folder.absolute()) for folder in folders]


@pytest.fixture
def python(tmp_path):
    """Runs Python in the test's folder, and checks its exit status."""

    def run(*arguments, status=0, **environment):
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=500,
        )
        result.output = result.stdout + result.stderr
        assert status is None or result.returncode == status, result.output
        return result

    return run
