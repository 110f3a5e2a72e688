"""Installed from a wheel or from git, the whole loop works in a folder with its own `db.py`."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
_START = """
import subprocess, sys, torch, conformance, db, tuned_kernels as kernels
assert db.IS_MINE and sys.prefix in kernels.__file__ and sys.prefix in conformance.__file__
x = torch.randn(4, 64, device="cuda" if torch.cuda.is_available() else "cpu")
conformance.check(kernels.relu, case={})
print("passed")
"""
_LOOP = """
with kernels.record("calls.jsonl"):
    kernels.softmax(x, -1)
gpu = [] if x.is_cuda else ["--gpu", "emulated"]
command = [f"{sys.prefix}/bin/tuned-kernels", "tuner", *gpu, "--workload", "calls.jsonl"]
subprocess.run([*command, "--budget", "300"], check=True)
print(kernels.explain(kernels.softmax, x, -1).source)
"""


def _run(*command, folder, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A repository of the files that git would keep, as they are now."""
    if not (ROOT / ".git").exists():
        pytest.skip("it needs a git checkout")
    copy = tmp_path / "checkout"
    for name in _run("git", "ls-files", "-co", "--exclude-standard", folder=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        _run("git", *command, folder=copy)
    return copy


def _built_wheel(checkout):
    _run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "dist", ".", folder=checkout)
    (wheel,) = checkout.glob("dist/*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    for root in ("kernels", "db"):
        files = (each for each in (checkout / root).rglob("*.*") if each.is_file())
        assert {str(each.relative_to(checkout / root)) for each in files} <= packed
    assert {"tuned_kernels/py.typed", "conformance/py.typed", "tuner/cli/report.html"} <= packed
    assert not any(name.startswith(("kernels/", "db/", "tests/")) for name in packed)
    return wheel


def _from_git(checkout):
    return f"git+file://{checkout}"


# pip builds the same wheel from a git URL, so that one need not go through the whole loop again.
@pytest.mark.parametrize(
    ("source", "program", "outcome"),
    [(_built_wheel, _START + _LOOP, "tuned"), (_from_git, _START, "passed")],
    ids=["wheel", "git"],
)
def test_an_installed_copy_works(checkout, tmp_path, source, program, outcome):
    home, project = tmp_path / "environment", tmp_path / "project"
    venv.create(home)
    # It borrows the dependencies. An editable install of ours beside them is not seen this way.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = "-m", "pip", "install", "--no-deps", "--ignore-installed", source(checkout)
    _run(home / "bin/python", *install, folder=tmp_path)
    shutil.rmtree(checkout)

    project.mkdir()
    (project / "db.py").write_text("IS_MINE = True")
    assert _run(home / "bin/python", "-c", program, folder=project).split()[-1] == outcome
