"""The stage that only a GPU runs, here on the CPU with a clock that is told what to say."""

import pytest
import torch

from conformance.judge.examination import Examination
from conformance.judge.results import Settings, Stop, Task
from conformance.judge.sizes import SMALL
from conformance.measuring import timing

STORES_WHEN_TIMED = """
import sys, torch
from zoo.solutions.launchers import scaled_relu
class ModelNew(torch.nn.Module):
    stored = None
    def forward(self, x):
        if sys._getframe(3).f_code.co_name == "median_us":
            self.stored = scaled_relu(x)
        return scaled_relu(x) if self.stored is None else self.stored
"""


@pytest.fixture
def timed(zoo, tmp_path, monkeypatch):
    def run(solution, times):
        def median_us(works, device, repeats):
            for work in works:
                work()
            return times[: len(works)]

        monkeypatch.setattr(timing, "median_us", median_us)
        monkeypatch.setattr(timing, "roof_bytes_per_us", lambda device: 1024)
        monkeypatch.setattr(torch, "compile", lambda model: model)
        settings = Settings("cpu", 60, 60, 16, against_compile=True)
        task = Task(zoo / "problems/scaled_relu.py", solution)
        examination = Examination(task, settings, SMALL, tmp_path)
        with torch.no_grad():
            for stage in ("plan", "load", "check_own_inputs", "measure_speed"):
                getattr(examination, stage)()
        return examination.result

    return run


@pytest.mark.parametrize(("microseconds", "is_flagged"), [(2, False), (1, True)])
def test_a_time_under_the_roof_is_flagged(timed, zoo, microseconds, is_flagged):
    result = timed(zoo / "scaled_relu/plain.py", [microseconds, 8, 4])  # It moves 2,048 bytes.
    assert (result.speedup, result.speedup_over_compile) == pytest.approx(
        (8 / microseconds, 4 / microseconds)
    )
    assert result.under_roof == is_flagged


def test_a_solution_must_still_be_right_after_it_was_timed(timed, tmp_path):
    (tmp_path / "solution.py").write_text(STORES_WHEN_TIMED)
    with pytest.raises(Stop) as stopped:
        timed(tmp_path / "solution.py", [1, 8, 4])
    assert stopped.traceback[-2].name == "measure_speed"
