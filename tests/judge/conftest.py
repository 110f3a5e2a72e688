import json
import os
from pathlib import Path

import pytest


@pytest.fixture
def zoo():
    return Path(__file__).parents[1] / "zoo/solutions"


@pytest.fixture
def judge(python, tmp_path, zoo):
    """Runs the command. What it returns has the `lines` of the JSON file, by solutions' stems."""

    def run(*arguments, status=0, device="cpu"):
        path = os.pathsep.join((os.environ["PYTHONPATH"], str(zoo.parents[1])))
        options = "--json", "results.jsonl", "--device", device, "--jobs", 1
        command = "-m", "conformance", "judge", *arguments, *options
        result = python(*command, status=status, PYTHONPATH=path)
        result.records = list(
            map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
        )
        result.lines = {Path(each["solution"]).stem: each for each in result.records}
        return result

    return run
