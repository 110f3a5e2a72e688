"""Many solutions at once: limits, reruns, and what is written."""

import json
import shutil
from pathlib import Path

import pytest

from conformance.judge import launches, report
from conformance.judge.journal import Journal
from conformance.judge.results import BadInput, Finding, Result, Settings, Task
from conformance.judge.supervisor import Supervisor

MODEL = """
import os, time, torch
class ModelNew(torch.nn.Module):
    def forward(self, x):
        {}
"""
BODIES = {
    "hangs": "os.system('sleep 99 & echo $! >> child'); time.sleep(99)",
    "grows": "held = [torch.ones(1 << 26) for _ in range(8)]; time.sleep(99)",
    "exits": "print('last \\x1b[2Jwords', flush=True); os._exit(0)",
}


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.slow
def test_each_loss_costs_one_solution_and_a_rerun_goes_on(judge, zoo, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    for name, body in BODIES.items():
        (folder / f"{name}.py").write_text(MODEL.format(body))
    (folder / "unfinished.py").write_text("class ModelNew(")
    shutil.copy(zoo / "scaled_relu/plain.py", folder)
    arguments = zoo / "problems/scaled_relu.py", "mine", "--timeout", 5, "--memory", 1

    first = judge(*arguments, "--html", "page.html", status=1)
    kinds = {name: [x["kind"] for x in each["findings"]] for name, each in first.lines.items()}
    assert kinds == {
        "exits": ["crash"],
        "grows": ["memory limit"],
        "hangs": ["hang"],
        "plain": [],
        "unfinished": ["build"],
    }
    assert "last \x1b[2Jwords" in first.lines["exits"]["findings"][0]["message"]
    assert "\x1b" not in first.output + (tmp_path / "page.html").read_text()
    assert "[5/5]" in first.stderr
    assert "1 right, 4 error" in first.stdout
    children = (tmp_path / "child").read_text()
    assert not any(map(is_running, children.split()))

    shutil.copy(folder / "plain.py", folder / "unfinished.py")
    second = judge(*arguments, status=1)
    assert "4 of 5 solutions were judged already" in second.stderr
    assert (tmp_path / "child").read_text() == children
    assert len(second.records) == 5
    assert second.lines["unfinished"]["verdict"] == "right"


@pytest.mark.slow
def test_a_problem_that_fails_is_blamed_and_not_its_solution(judge, zoo, tmp_path):
    problem = (zoo / "problems/scaled_relu.py").read_text().replace("torch.relu", "torch.rleu")
    (tmp_path / "typo.py").write_text(problem)
    result = judge("typo.py", zoo / "scaled_relu/plain.py", status=2)
    assert "Error: typo.py: it raised AttributeError" in result.stderr
    assert result.lines["plain"]["verdict"] == "unchecked"


@pytest.mark.slow
def test_each_job_sees_a_gpu_of_its_own(zoo, tmp_path):
    tasks = [Task(zoo / "problems/scaled_relu.py", tmp_path / f"{n}.py") for n in range(2)]
    for task in tasks:
        task.solution.write_text("import os; raise ValueError(os.environ['CUDA_VISIBLE_DEVICES'])")
    results = Supervisor(Settings("cpu", 60, 60, 16), ["3", "5"], jobs=2).results(tasks)
    assert sorted(result.worst.headline[-1] for _, result in results) == ["3", "5"]


def test_builds_of_one_name_are_kept_apart_and_a_dead_lock_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))

    def killed_build(name, cuda_sources, build_directory):
        Path(build_directory, "lock").touch(exist_ok=False)
        return build_directory

    first, again, other = (
        launches._built_apart(killed_build, {"name": "same", "cuda_sources": each})
        for each in "aab"
    )
    assert first == again != other


def test_a_journal_keeps_other_lines_and_drops_only_a_torn_last_one(tmp_path):
    path, task = tmp_path / "results.jsonl", Task(Path("p.py"), Path("a.py"))
    other = {"problem": "p.py", "solution": "other.py", "verdict": "right", "mine": 1}
    path.write_text(json.dumps(other) + '\n{"problem": "p.py", "solu')
    journal, result = Journal(path), Result("p.py", "a.py", fingerprint="1")
    journal.add(result)
    journal.add(Result("p.py", "b.py", [Finding("unchecked", "lacking", "")], fingerprint="1"))
    assert json.loads(path.read_text().splitlines()[0]) == other
    assert Journal(path).earlier(task, "1") == result
    assert Journal(path).earlier(task, "2") is None
    assert Journal(path).earlier(task._replace(solution=Path("b.py")), "1") is None

    path.write_text(text := path.read_text() + "{my own remark\n")
    with pytest.raises(BadInput, match=r"results\.jsonl: line 4"):
        Journal(path)
    assert path.read_text() == text


def test_users_text_stays_text(tmp_path, capsys):
    text = '"><script>alert(1)</script>[red]\x1b[2J\udc80'
    result = Result(text, text, [Finding("error", "raised", f"{text}\n{text}", text)], notes=[text])
    report.write_page(tmp_path / "page.html", [result])
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 7
    for results in ([result], [result, result]):
        report.print_table(results)
        assert r"[red]\x1b[2J" in (output := capsys.readouterr().out)
        assert "\x1b" not in output
