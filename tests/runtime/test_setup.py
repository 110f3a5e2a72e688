"""A machine that cannot run our kernels gets one `SetupError`, by whichever way it is met."""

import re
import sys
from functools import cache
from types import SimpleNamespace

import fake_driver
import pytest
import torch
from click.testing import CliRunner
from cupy_backends.cuda.libs import nvrtc as cupys_nvrtc

import conformance
import tuned_kernels as kernels
from tuned_kernels.runtime.backends.cuda import driver, nvrtc, nvrtc_library, requirements
from tuned_kernels.runtime.backends.cuda.requirements import nearest_target
from tuner.cli.main import main

KNOWN_TO_12_6 = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90)
KNOWN_TO_12_8 = (*KNOWN_TO_12_6, 100, 101, 120)


@pytest.mark.parametrize(
    ("gpu", "known", "target"),
    [
        (86, KNOWN_TO_12_6, "sm_86"),
        (87, KNOWN_TO_12_6, "sm_87"),
        (90, KNOWN_TO_12_6, "sm_90a"),
        (100, KNOWN_TO_12_6, "compute_90"),
        (120, KNOWN_TO_12_6, "compute_90"),
        (103, KNOWN_TO_12_8, "sm_100"),
        (110, KNOWN_TO_12_8, "compute_100"),
        (121, KNOWN_TO_12_8, "sm_120"),
        (130, KNOWN_TO_12_8, "compute_120"),
        (80, (90, 100), None),
    ],
)
def test_a_gpu_gets_the_nearest_target_that_runs(gpu, known, target):
    assert nearest_target(gpu, known) == target


def test_a_gpu_that_nvrtc_has_not_heard_of_runs_ptx(monkeypatch):
    fake = fake_driver.install(monkeypatch, (99, 0), version=(99, 0))
    kernels.relu(torch.ones(1000))
    newest = max(nvrtc.library().architectures())
    assert f".target sm_{newest}\n".encode() in fake.launched[0].image


def find_nvrtc_anew(monkeypatch):
    anew = cache(nvrtc_library.library.__wrapped__)
    for module in (nvrtc_library, nvrtc):
        monkeypatch.setattr(module, "library", anew)
    monkeypatch.delenv("KERNELS_NVRTC", raising=False)


def with_nvrtc(monkeypatch, release, **gpu):
    fake_driver.install(monkeypatch, **gpu)
    find_nvrtc_anew(monkeypatch)
    found = nvrtc_library.find()
    found.version = release
    monkeypatch.setattr(nvrtc_library, "find", lambda: found)


def with_cupy(monkeypatch, *builds):
    fake_driver.install(monkeypatch)
    find_nvrtc_anew(monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(nvrtc_library, "cupy_builds", lambda: dict.fromkeys(builds, "14.0.1"))

    def fail():
        raise RuntimeError("no libnvrtc.so\nand pages more")

    if builds:
        monkeypatch.setattr(cupys_nvrtc, "getVersion", fail)
    else:
        monkeypatch.setitem(sys.modules, "cupy_backends.cuda.libs", None)


def with_named_nvrtc(monkeypatch, path):
    fake_driver.install(monkeypatch)
    find_nvrtc_anew(monkeypatch)
    monkeypatch.setenv("KERNELS_NVRTC", path)


MACHINES = {
    "an old GPU": (
        lambda patch: fake_driver.install(patch, (7, 5), name="Tesla T4"),
        r"cuda:0 is Tesla T4 \(sm_75\), .* needs sm_80 .* `export CUDA_VISIBLE_DEVICES=N`",
    ),
    "an old driver": (
        lambda patch: with_nvrtc(patch, (13, 0), version=(12, 2)),
        r"supports CUDA 12\.2, and a kernel from NVRTC 13\.0 needs CUDA 13\.0: .*driver 580 .*`",
    ),
    "a driver too old for PTX": (
        lambda patch: with_nvrtc(patch, (12, 9), capability=(99, 0), version=(12, 8)),
        r"supports CUDA 12\.8, and PTX from NVRTC 12\.9 needs CUDA 12\.9: .*newest driver .*`",
    ),
    "an old NVRTC": (
        lambda patch: with_nvrtc(patch, (12, 4)),
        r"NVRTC 12\.4 was found at /.* need 12\.6 or later: run `pip install .*nvidia-cuda-nvrtc",
    ),
    "no CuPy": (
        with_cupy,
        r"need CuPy, .* the cu13 extra .* `pip install cupy-cuda13x`",
    ),
    "another CUDA's CuPy": (
        lambda patch: with_cupy(patch, "cupy-cuda12x"),
        r"cupy-cuda12x 14\.0\.1, .* `pip uninstall -y cupy-cuda12x && pip install cupy-cuda13x`",
    ),
    "no NVRTC": (
        lambda patch: with_cupy(patch, "cupy-cuda13x"),
        r"cannot load NVRTC 13, .* \(no libnvrtc\.so\): run `pip .* 'nvidia-cuda-nvrtc==13\.\*'`",
    ),
    "a misnamed NVRTC": (
        lambda patch: with_named_nvrtc(patch, "/no/libnvrtc.so.12"),
        r"KERNELS_NVRTC=/no/libnvrtc\.so\.12 cannot be loaded .* `unset KERNELS_NVRTC`",
    ),
    "another library for NVRTC": (
        lambda patch: with_named_nvrtc(patch, torch._C.__file__),
        r"cannot be loaded as NVRTC: it is some other library",
    ),
}


def assert_all_give(advice, *ways):
    """The ways in, and then the commands, all give the same words."""
    texts = set()
    for way in (*ways, kernels.enable, lambda: conformance.check(kernels.relu)):
        with pytest.raises(kernels.SetupError, match=advice) as caught:
            way()
        texts.add(str(caught.value))
    (text,) = texts
    for command, status in ((["--op", "relu"], 2), (["bench"], 2), (["doctor"], 1)):
        result = CliRunner().invoke(main, command)
        assert (result.exit_code, result.output.count(text)) == (status, 1), result


@pytest.fixture(autouse=True)
def _no_worker(monkeypatch):
    """The tuner starts one ahead of its checks, and it would import torch for nothing."""
    monkeypatch.setattr("conformance.engine.worker.Worker", lambda _: SimpleNamespace(close=list))


@pytest.mark.parametrize(("make", "advice"), MACHINES.values(), ids=MACHINES)
def test_an_unsupported_machine_is_told_what_to_do(monkeypatch, make, advice):
    make(monkeypatch)
    x = torch.ones(512, 512, dtype=torch.bfloat16)
    assert_all_give(advice, lambda: kernels.relu(x), lambda: kernels.matmul(x, x))


def no_such_library(name):
    raise OSError(f"{name}: no such file")


@pytest.mark.parametrize(
    ("version", "advice"),
    [
        ((12, 2), r"supports CUDA 12\.2, and torch \S+ needs CUDA 13\.0: install driver 580 .*`"),
        (None, r"libcuda\.so\.1 cannot be loaded .*: install .*driver .*`"),
    ],
)
def test_a_driver_that_hides_the_gpu_from_torch_is_named(monkeypatch, version, advice):
    real = driver.library.__wrapped__
    fake_driver.install(monkeypatch, version=version)
    if version is None:
        monkeypatch.setattr(driver, "library", real)
        monkeypatch.setattr(driver, "ctypes", SimpleNamespace(CDLL=no_such_library))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(requirements, "has_gpu_hardware", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert_all_give(advice)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.warns(UserWarning, match="there is no GPU"):
        kernels.enable()


def test_a_users_launcher_runs_where_our_kernels_cannot(monkeypatch):
    fake_driver.install(monkeypatch, (7, 5))

    @kernels.tunable(like="relu", space={"step": (1, 2)})
    def mine(x, *, step):
        return x.relu()

    assert mine(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_the_doctor_prints_each_part_and_runs_a_kernel(python, tmp_path, database):
    cache = tmp_path / "cache"
    printed = python("-m", "tuner", "doctor", KERNELS_CACHE=str(cache)).output
    parts = dict(line.split(maxsplit=1) for line in printed.splitlines())
    assert " ".join(parts) == "card driver NVRTC CuPy torch compiler cache database kernel"
    assert parts["NVRTC"].startswith("{}.{}, /".format(*nvrtc.library().version))
    assert (parts["cache"], parts["database"]) == (str(cache), f"{database}, not yet made")
    assert parts["kernel"].startswith("relu ran on")
    assert not database.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no C++ compiler")
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_the_doctor_names_a_missing_compiler_and_a_damaged_database(python, database, compiler):
    database.write_text("not a database")
    printed = python("-m", "tuner", "doctor", status=1, CXX=compiler).output
    assert re.search(rf"{compiler} .* install g\+\+ \(`apt install g\+\+`\)", printed)
    assert f"\n\n{database}" in printed
    assert "Traceback" not in printed
