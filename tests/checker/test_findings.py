"""A check goes on after a failure, and reports each cause once, the worst first."""

import json
import os
import pty
import subprocess
import sys

import pytest
import torch

import conformance

RELU = {"like": "relu", "dtypes": [torch.float32], "device": "cpu"}


def with_three_faults(x):
    if not x.numel():
        raise ZeroDivisionError(f"no grid for {list(x.shape)}")
    result = torch.where(x > 0, x, 0)
    if x.ndim and x.shape[-1] > 4096:
        result[..., 4096:] += 1
    return result


@pytest.fixture(scope="module")
def failure():
    with pytest.raises(conformance.Failure) as caught:
        conformance.check(with_three_faults, **RELU)
    return caught.value


def test_each_cause_is_told_once_and_exceptions_come_last(failure):
    assert [each.kind for each in failure.findings] == ["wrong", "wrong", "raised"]
    for cause in ("fails at 4097", "expected nan", "ZeroDivisionError"):
        assert str(failure).count(cause) == 1
    assert failure.case == failure.findings[0].case
    assert f"passed {failure.report.checked} cases" in str(failure)
    assert failure.report.checked > 100


def test_each_finding_can_be_run_again(failure):
    for each in failure.findings:
        with pytest.raises(conformance.Failure) as again:
            exec(str(each).partition("To reproduce it:")[2], {})
        assert again.value.findings[0].kind == each.kind


def test_a_program_gets_the_same(failure):
    record = json.loads(failure.to_json(), parse_constant=pytest.fail)
    assert [(x["kind"], x["case"]) for x in record["findings"]] == [
        (each.kind, each.case) for each in failure.findings
    ]
    assert record["passed"] == failure.report.checked
    passing = json.loads(conformance.check(torch.relu, case={}, **RELU).to_json())
    assert passing.keys() == record.keys()
    assert (passing["passed"], passing["findings"]) == (1, [])


def test_a_fault_of_layout_is_one_finding_in_any_tensor_and_in_the_gradient():
    def ignores_strides(x, y):
        return sum(each.flip(0) if each.stride(0) == 2 else each for each in (x, y))

    claims = {"reference": torch.add, "shapes": ("n", "n"), "sizes": {"n": range(2, 40)}}
    with pytest.raises(conformance.Failure) as caught:
        conformance.check(
            ignores_strides,
            **claims,
            only=lambda x, y: not (x.is_neg() or y.is_neg()),
            dtypes=[torch.float32],
            device="cpu",
            grad=True,
        )
    (finding,) = caught.value.findings
    assert finding.count > 20


def test_a_nan_that_was_computed_is_not_called_poison():
    def nan(x):
        return torch.full_like(x, torch.nan).neg()

    with pytest.raises(conformance.Failure, match="got nan, expected"):
        conformance.check(nan, like="relu", case={"dtype": "bfloat16"}, device="cpu")


def test_a_registered_spec_shadows_a_built_in_one_but_not_for_our_op(python):
    script = """
import torch, conformance, tuned_kernels as kernels
cases = lambda draw: conformance.call(draw.tensor("x", (3,)))
for name in ("attention", "relu"):
    conformance.register(conformance.Spec(name, reference=torch.neg, cases=cases))
    conformance.check(torch.neg, like=name, case={}, device="cpu")
print(conformance.check(kernels.relu, case={}, device="cpu").checked)
"""
    assert python("-c", script).stdout == "1\n"


@pytest.mark.slow
def test_a_terminal_shows_progress_and_the_first_finding_before_the_end():
    script = """
import torch, conformance
conformance.check(lambda x: x.relu() + (x.ndim == 3), like="relu", dtypes=["int8"], device="cpu")
"""
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs):
        shown = b""
        while b"Traceback" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"cases passed" in shown.partition(b"Looking for other causes")[2]
