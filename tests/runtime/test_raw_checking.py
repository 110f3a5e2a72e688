"""A launcher that uses a `RawKernel`, under the checker and the tuner."""

import runpy

import pytest

import conformance
import tuned_kernels as kernels
from tuning_db import store

MODULE = '''
import torch
import conformance
import tuned_kernels as kernels

SOURCE = """
__global__ void crossed_relu(const float* x, float* out, long long n) {
  extern __shared__ float tile[];
  long long first = 1ll * blockIdx.x * blockDim.x, t = threadIdx.x, other = blockDim.x - 1 - t;
  if (first + t < n) tile[t] = x[first + t];
  if (SYNCS) __syncthreads();
  if (first + other < n) out[first + other] = tile[other] <= 0 ? 0 : tile[other];
}"""


def launch(x, *, syncs=1, block=64, spare=0):
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel = kernels.RawKernel(SOURCE, "crossed_relu", (f"-DSYNCS={syncs}",))
    kernel((-(-x.numel() // block),), (block,), (x, out, x.numel()), shared_mem=4 * block + spare)
    return out


CLAIMS = {"like": "relu", "dtypes": [torch.float32], "only": lambda x: x.numel() < 13_000}


@kernels.tunable(space={"syncs": [0, 1], "block": [64]}, **CLAIMS)
def tuned(x, *, syncs, block):
    return launch(x, syncs=syncs, block=block)
'''


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    return runpy.run_path(str(tmp_path / "mine.py"))


@pytest.mark.slow
def test_a_race_is_one_finding_with_its_lines(mine):
    with pytest.raises(conformance.Failure) as caught:
        conformance.check(lambda x: mine["launch"](x, syncs=0), device="cpu", **mine["CLAIMS"])
    (finding,) = caught.value.findings
    assert finding.kind == "unstable"
    assert "at crossed_relu.cu:5: if (first + t < n) tile[t] =" in str(finding)


@pytest.mark.slow
def test_a_suite_keeps_to_the_emulated_card(mine, python, tmp_path):
    suites = """import conformance
from mine import CLAIMS, launch
test_large = conformance.suite(lambda x: launch(x, spare=120_000), **CLAIMS)"""
    (tmp_path / "test_mine.py").write_text(suites)
    pytest_on = "-m", "pytest", "-qx", "test_mine.py", "-k", "contiguous", "--conformance-emulate"
    assert "passed" in python(*pytest_on, "h100").stdout
    assert "a block on l4 may have from 0 to 101,376" in python(*pytest_on, "l4", status=1).stdout


@pytest.mark.slow
def test_the_tuner_stores_no_configuration_that_races(mine, python, database):
    output = python("-m", "tuner", "--gpu", "emulated", "--target", "mine.py", "--op", "tuned")
    assert "race in shared memory" in output.stdout
    assert {row.config["syncs"] for row in store.read(database)} == {1}


@pytest.mark.slow
def test_a_launch_of_mostly_idle_threads_is_declined_while_it_is_checked(mine):
    kernel = kernels.RawKernel(mine["SOURCE"], "crossed_relu", ("-DSYNCS=1",))

    def with_a_block_for_each_element(x):
        x, out = x.contiguous(), x.new_empty(x.shape)
        kernel(x.numel(), 64, (x, out, x.numel()), shared_mem=256)
        return out

    claims = mine["CLAIMS"] | {"only": lambda x: not 8 < x.numel() <= 4096}
    report = conformance.check(with_a_block_for_each_element, device="cpu", **claims)
    assert report.checked
    assert "too many idle threads" in str(report)
