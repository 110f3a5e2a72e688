"""The programs of the released manual still run. They are read from the repository's history."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

RELEASED = "c2af7ce"
# It edits the package's own folders, which have moved. The changelog gives the step.
NOT_A_PROGRAM = "adding-an-operation.md"


@pytest.fixture
def released(tmp_path):
    paths = "README.md", "docs", "examples", "tests/manual_examples.py"
    command = "git", "archive", RELEASED, *paths
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"it needs a git checkout that has the commit {RELEASED}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


def test_its_python_blocks_run(python, released):
    pages = [x for x in sorted(released.rglob("*.md")) if x.name != NOT_A_PROGRAM]
    blocks = sum(page.read_text(encoding="utf-8").count("```python") for page in pages)
    ran = python(released / "tests/manual_examples.py", *pages).stdout.split()[-1]
    assert int(ran) == blocks > 0


def test_its_sparse_example_runs(python, released):
    assert "M=ic0" in python(released / "examples/poisson.py").stdout
