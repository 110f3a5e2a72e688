"""The command once, how it pairs files, and how it refuses."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from conformance.judge import command
from conformance.judge.pairing import tasks_for

PROBLEM = "from elsewhere import Model, get_inputs, get_init_inputs"
SOLUTION = "ModelNew = None"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    return write


def test_a_fragile_solution_is_explained_and_does_not_fail_the_run(judge, zoo):
    result = judge(zoo / "problems/scaled_relu.py", zoo / "scaled_relu/ignores_strides.py")
    assert "fragile: on inputs that are transposed" in result.stdout
    (line,) = result.records
    assert line.keys() >= {"problem", "solution", "verdict", "findings", "speedup"}
    assert line["verdict"] == "fragile"


def test_solutions_find_their_problems_by_name(write):
    pairs = {
        "level_1_problem_1_sample_0_kernel.py": "level1/1_Product.py",
        "level_2_problem_1_sample_3_kernel.py": "level2/1_Conv.py",
        "level_1_problem_19_sample_0_kernel.py": "level1/19_ReLU.py",
        "19_ReLU/first.py": "level1/19_ReLU.py",
        "norm_v2.py": "norm.py",
        "norm_fused_v2.py": "norm_fused.py",
        "level2/twin.py": "level2/twin.py",
    }
    write({f"p/{each}": PROBLEM for each in (*pairs.values(), "level1/twin.py")})
    write({f"s/{each}": SOLUTION for each in pairs})
    write({"s/helper.py": "", "s/eval_results.json": "{}", "s/.cache/norm.py": SOLUTION})
    found = {str(each.solution): str(each.problem) for each in tasks_for(Path("p"), Path("s"))}
    assert found == {f"s/{solution}": f"p/{problem}" for solution, problem in pairs.items()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("p/a.py missing.py", "missing.py: there is no such file"),
        ("s/a.py p/a.py", "s/a.py: it is not a KernelBench problem"),
        ("broken.py s/a.py", "broken.py: it is not valid Python"),
        ("p/a.py notes.txt", "notes.txt: it should be a .py file"),
        ("p/a.py cut/a.json", "cut/a.json: a solution of p/a.py must be a .py file"),
        ("cut/a.json s/a.py", "cut/a.json: line 1: it is not JSON"),
        ("p cut", "cut/a.json: line 1: it is not JSON"),
        ("p stray", "stray/b.py: no problem in p goes with it"),
        ("twice s", "s/a.py: both twice/x/a.py and twice/y/a.py"),
        ("p p", "p: it holds no solution"),
        ("p s --json notes.txt", "notes.txt: it exists and is not"),
        ("p s --html s/a.py", "s/a.py: it exists and is not"),
        ("p s --json no/such.jsonl", "no/such"),
        ("p s --json out --html out", "need a file each"),
        ("p s --timeout nan", "--timeout"),
        ("p s --compile", "--compile: nothing is timed"),
    ],
)
def test_wrong_usage_names_the_file_and_changes_nothing(write, arguments, message):
    files = {"p/a.py": PROBLEM, "s/a.py": SOLUTION, "stray/b.py": SOLUTION, "broken.py": "def ("}
    files |= {"twice/x/a.py": PROBLEM, "twice/y/a.py": PROBLEM}
    write(files := files | {"notes.txt": "mine", "cut/a.json": '{"name": '})
    result = CliRunner().invoke(command.judge, [*arguments.split(), "--device", "cpu"])
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert {str(x): x.read_text() for x in Path().rglob("*") if x.is_file()} == files
