"""Every command runs once, as a user types it. `tuner/` and `checker/` test each in depth."""

import json
from pathlib import Path

import click
from click.testing import CliRunner

from tuner.cli.main import main

TABLES = Path(__file__).parents[1] / "docs/results/search-tables.jsonl"
LAUNCHER = """
import torch, tuned_kernels as kernels

@kernels.tunable(like="relu", space={"parts": [1, 2]}, only=lambda x: x.ndim == 1)
def my_relu(x, *, parts):
    return torch.cat([each.relu() for each in x.tensor_split(parts)])
"""
CALL = {"op": "my_relu", "args": {"x": {"shape": [64], "dtype": "float32"}}}


def commands_of(group):
    for name, command in group.commands.items():
        is_group = isinstance(command, click.Group)
        yield from (f"{name} {each}" for each in commands_of(command)) if is_group else [name]


def test_a_tuned_row_passes_through_every_command_of_the_tuner(python, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(LAUNCHER)
    (tmp_path / "calls.jsonl").write_text(json.dumps(CALL))
    options = "--gpu", "emulated", "--target", "mine.py", "--workload", "calls.jsonl"
    assert "Keys: 1 tuned." in python("-m", "tuner", *options).stdout

    monkeypatch.chdir(tmp_path)
    ran = set()

    def run(command, *arguments):
        ran.add(command)
        result = CliRunner().invoke(main, [*command.split(), *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    assert "my_relu" in run("db show")
    run("db export", "-o", "rows.jsonl")
    run("db prune", "--all")
    assert "my_relu" not in run("db show")
    run("db merge", "rows.jsonl")
    run("report", "-o", "report.html")
    assert "my_relu" in (tmp_path / "report.html").read_text()
    assert "relu ran on" in run("doctor")
    assert "random" in run("replay", str(TABLES), "--seeds", "1")
    run("bench", "--op", "where", "--record", "bench.jsonl")
    assert '"op": "where"' in (tmp_path / "bench.jsonl").read_text()
    assert ran == set(commands_of(main))


def test_the_checker_runs_as_a_module_and_compiles_only_what_it_runs(python, tmp_path):
    options = "--op", "neg", "-k", "float32-contiguous"
    output = python("-m", "conformance", *options, KERNELS_CACHE=tmp_path / "cache").stdout
    assert "1 passed" in output
    kernels = list((tmp_path / "cache").glob("map_*"))
    assert len(kernels) == 1, "it compiled for groups that were not selected"


def test_the_console_script_reaches_both_commands(python):
    script = "import sys, tuned_kernels_cli; sys.exit(tuned_kernels_cli.main())"
    assert "--budget" in python("-c", script, "tuner", "--help").stdout
    assert "--emulate" in python("-c", script, "conformance", "--help").stdout
