"""The checker under pytest, as other projects run it."""

from xml.etree import ElementTree

import pytest
import torch

from conformance.engine import devices
from conformance.engine.campaign import Campaign
from conformance.engine.report import Failure, Report
from conformance.engine.runner import CaseRunner
from conformance.pytest_support.targets import our_kernels
from conformance.subjects import make_subject
from tuned_kernels import relu
from tuned_kernels.runtime.op import OPS

pytestmark = pytest.mark.slow

PYTEST = ("-m", "pytest", "-p", "pytest_tuned_kernels", "-q")
FRAGILE = """
import ctypes, time
import torch
import conformance

def fragile(x):
    if x.ndim >= 2 and x.stride(-1) > 1 and x.stride(-2) == 1:
        ctypes.string_at(0)
    if x.is_neg():
        time.sleep(600)
    if 0 in x.stride() and x.numel() > 1:
        return torch.zeros_like(x)
    return torch.relu(x)

test_fragile = conformance.suite(fragile, like="relu", dtypes=[torch.float32], device="cpu")
"""
SOME = ("-k", "transposed or lazy or expanded or offset", "--conformance-timeout", "3")


def outcomes(report):
    cases = ElementTree.parse(report).iter("testcase")
    return {
        case.get("name").partition("[")[2][:-1]: next((f.text for f in case.iter("failure")), None)
        for case in cases
    }


def test_a_crash_or_a_hang_fails_its_own_test_alone(python, tmp_path):
    (tmp_path / "test_mine.py").write_text(FRAGILE)
    result = python(*PYTEST, *SOME, "-n", "2", "--junitxml", "report.xml", status=1)
    found = outcomes(tmp_path / "report.xml")
    assert "crashed its process: SIGSEGV" in found["relu-float32-transposed"]
    assert "strides [1, 2], values: normal" in found["relu-float32-transposed"]
    assert "it hung: no answer in 3 s" in found["relu-float32-lazy"]
    assert "negated view" in found["relu-float32-lazy"]
    assert "passes when contiguous" in found["relu-float32-expanded"]
    assert found["relu-float32-offset"] is None
    assert "back end: the CPU" in result.stdout

    lines = found["relu-float32-expanded"].partition("To reproduce it:")[2]
    assert "are wrong" in python("-c", lines, status=1).stderr
    rerun = python(*PYTEST, "--lf", "-x", status=1)
    assert "1 failed" in rerun.stdout
    assert "passed" not in rerun.stdout.splitlines()[-1]


@pytest.mark.gpu
def test_a_poisoned_context_fails_its_own_test_alone(python, tmp_path):
    poison = "x.new_zeros(1)[torch.tensor([9], device=x.device)]"
    source = FRAGILE.replace("ctypes.string_at(0)", poison).replace('"cpu"', '"cuda"')
    (tmp_path / "test_mine.py").write_text(source)
    python(*PYTEST, "-k", "transposed or offset", "--junitxml", "report.xml", status=1)
    found = outcomes(tmp_path / "report.xml")
    assert "poisoned the CUDA context" in found["relu-float32-transposed"]
    assert found["relu-float32-offset"] is None


def test_a_run_in_which_everything_was_declined_fails(python, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import conformance, torch\n"
        "test_it = conformance.suite(torch.relu, like='relu', device='cpu', only=lambda x: False)"
    )
    result = python(*PYTEST, "-k", "float32-offset", status=1)
    assert "nothing was checked" in result.stdout


def test_another_projects_run_is_left_alone(python, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser):\n"
        "    for name in ('--device', '--op', '--depth', '--target'):\n"
        "        parser.addoption(name)\n"
    )
    (tmp_path / "conformance.py").write_text("raise SystemExit('not ours')")
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test_it(request):\n"
        "    assert request.config.getoption('device') == 'phone'\n"
        "    assert not {'torch', 'tuned_kernels', 'conformance'} & sys.modules.keys()\n"
    )
    assert "conformance" not in python(*PYTEST, "--device", "phone").stdout.replace(
        str(tmp_path), ""
    )


def test_a_target_module_is_checked_by_the_names_of_its_functions(python, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, tuned_kernels as kernels\n"
        "def relu(x): return torch.relu(x)\n"
        "def helper(): pass\n"
        "@kernels.tunable(like='softmax', space={'scale': [1, 2]})\n"
        "def my_softmax(x, dim, *, scale): return torch.softmax(x * scale, dim)\n"
    )
    options = ("--target", "mine", "--device", "cpu", "-k", "float32-offset")
    result = python("-m", "conformance", *options, status=1)
    assert "1 failed, 1 passed" in result.stdout
    assert "my_softmax-float32-offset" in result.stdout
    assert "launcher(scale=2)" in result.stdout


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        (("--op", "wher"), {}, "Did you mean where"),
        (("--target", "missing"), {}, "--target: missing cannot be imported"),
        (("--depth", "deep"), {}, "depth must be"),
        (("--device", "cuda"), {"CUDA_VISIBLE_DEVICES": ""}, 'Use "cpu"'),
        (("--device", "cpu"), {"CXX": "no-such-compiler"}, "install g++"),
    ],
)
def test_wrong_usage_or_the_wrong_machine_exits_2(python, options, environment, message):
    result = python("-m", "conformance", *options, status=2, **environment)
    assert message in result.output
    assert "Traceback" not in result.output


def test_a_gpu_that_torch_cannot_use_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(devices.requirements, "has_gpu_hardware", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(devices.WrongMachine, match="this machine has a GPU"):
        devices.choose_device(None)
    assert devices.choose_device("cpu").type == "cpu"


def test_an_op_with_no_spec_fails_the_suite(python, tmp_path):
    (tmp_path / "extra.py").write_text(
        "from tuned_kernels.runtime.public import operation\n@operation\ndef unchecked(x): ..."
    )
    result = python("-m", "conformance", "-p", "extra", "-k", "has_a_spec", status=1)
    assert "['unchecked']" in result.stdout


def test_a_variant_that_no_case_runs_fails_the_suite(monkeypatch):
    monkeypatch.setattr(OPS["relu"].variants["tiled"], "takes", lambda problem: False)
    subject, cpu = make_subject(relu, dtypes=[torch.int8]), torch.device("cpu")
    runner = CaseRunner(subject, cpu, every_variant=True)
    campaign = Campaign(subject, runner, cpu, depth="quick", seed=0, every_variant=True)
    with pytest.raises(Failure, match="runs the variant tiled of relu"):
        campaign.run(campaign.groups[-1], Report("relu", ""))


def test_the_reproducer_of_each_of_our_ops_names_it():
    for locator in our_kernels().values():
        subject, names = locator.find(*locator.names), {}
        exec("\n".join(subject.reproducer.imports), names)
        assert eval(subject.reproducer.arguments[0], names) is subject.as_given
