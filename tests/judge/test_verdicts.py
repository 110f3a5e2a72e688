"""Each solution of the zoo gets the verdict that its docstring gives."""

import re
from pathlib import Path

import pytest

# These meet a limit of the emulator's, or of a machine without a GPU.
ONLY_WITHOUT_A_GPU = ("vast_relu/one_size", "torch_elsewhere", "reads_outside", "falls_back_here")


def stated(path):
    return re.match(r'"""(.*?):', Path(path).read_text())[1]


def given(line):
    kinds = [each["kind"] for each in line["findings"] if each["verdict"] == line["verdict"]]
    return f"{line['verdict']} [{kinds[0]}]" if kinds else line["verdict"]


@pytest.mark.slow
def test_the_zoo_without_a_gpu(judge, zoo):
    records = judge(zoo / "problems", zoo, status=1).records
    lines = {str(Path(x["solution"]).relative_to(zoo).with_suffix("")): x for x in records}
    assert len(lines) == len([*zoo.glob("*/*.py")]) - len([*zoo.glob("problems/*.py")])
    assert {name: given(x) for name, x in lines.items()} == {
        name: stated(x["solution"]) for name, x in lines.items()
    }
    assert all(each["speedup"] is None for each in records)

    shares = {"plain": 1, "half_in_torch": 0.5, "copies_torch": 0}
    assert {name: lines[f"scaled_relu/{name}"]["own_share"] for name in shares} == shares
    assert lines["scaled_relu/refuses_others"]["refused"] > 0
    assert [name for name, each in lines.items() if each["needs_tf32"]] == ["product/in_tf32"]
    degenerate = {Path(x["problem"]).stem for x in records if "degenerate" in str(x["notes"])}
    assert degenerate == {"softmax", "normalised"}
    assert "would pass allclose" in lines["softmax/zeros"]["findings"][0]["message"]
    assert lines["vast_relu/plain"]["reduced"] == {"rows": [4096, 256], "width exponent": [16, 11]}
    assert lines["large_relu/far_off"]["reduced"] == {}
    assert "crashes.py" in lines["scaled_relu/crashes"]["findings"][0]["message"]
    assert lines["scaled_relu/one_size"]["findings"][0]["case"] == "at rows=5"


@pytest.mark.slow
@pytest.mark.gpu
def test_the_zoo_on_a_gpu(judge, zoo):
    records = judge(zoo / "problems", zoo, status=1, device="cuda").records
    records = [x for x in records if not any(name in x["solution"] for name in ONLY_WITHOUT_A_GPU)]
    assert {x["solution"]: x["verdict"] for x in records} == {
        x["solution"]: stated(x["solution"]).split()[0] for x in records
    }
    assert all(each["speedup"] > 0 for each in records if each["verdict"] == "right")
