"""The emulator stops a kernel at what a GPU would let pass."""

import shutil

import pytest
import torch

from tuned_kernels.runtime.arguments import pointer
from tuned_kernels.runtime.backends.base import Extent
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.backends.emulator.backend import thread_order
from tuned_kernels.runtime.errors import CompileError, KernelFault
from tuned_kernels.runtime.sources import Kernel, Launch


def run(folder, body, cluster=1):
    """Runs one cluster, of 64 threads in all, on 64 integers, and returns what it wrote."""
    source = folder / f"probe{len(list(folder.iterdir()))}.cu"
    source.write_text(
        '#include "cluster.cuh"\n#include "packs.cuh"\ntemplate <int>\n'
        f"__global__ void probe(int* out, int* in) {{ const int t = blockIdx.x * blockDim.x "
        f"+ threadIdx.x; {body} }}"
    )
    out, numbers = torch.zeros(64, dtype=torch.int32), torch.arange(64, dtype=torch.int32)
    pointers = [pointer("int", 0), pointer("int", 1)]
    launch = Launch(Kernel(source, "probe<0>"), cluster, 64 // cluster, pointers, cluster=cluster)
    function = Function()
    function.add("slot0, slot1 = operands")
    extents = {0: Extent(256, writable=True), 1: Extent(256, writable=False)}
    backend_for(torch.device("cpu")).add_launch(function, launch, extents)
    function.build()((out.data_ptr(), numbers.data_ptr()), (), None)
    return out.tolist()


REVERSE = "__shared__ int shared[64]; shared[t] = in[t]; {} out[t] = shared[63 - t];"


def test_barriers_and_shuffles_work(tmp_path):
    assert run(tmp_path, REVERSE.format("__syncthreads();")) == list(range(63, -1, -1))
    assert run(tmp_path, "out[t] = __shfl_sync(ALL_LANES, in[t], 5);") == [5] * 32 + [37] * 32


def test_a_missing_barrier_gives_a_result_that_depends_on_the_order(tmp_path):
    forward = run(tmp_path, REVERSE.format(""))
    with thread_order(reverse=True):
        assert run(tmp_path, REVERSE.format("")) != forward


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("out[t] = in[t + 1];", "thread 63: read of 4 bytes outside every tensor"),
        ("out[t - 1] = 0;", "thread 0: write of 4 bytes outside every tensor"),
        ("in[t] = 0;", "write of 4 bytes to an input"),
        ("out[t] = load_pack<4>(in + 1)[0];", "misaligned access"),
        ("if (t < 40) __syncthreads();", "divergent barrier"),
        ("if (t % 2) out[t] = __shfl_sync(ALL_LANES, t, 1);", "divergent warp collective"),
    ],
)
def test_a_fault_is_named(tmp_path, body, fault):
    with pytest.raises(KernelFault, match=fault):
        run(tmp_path, body)


def test_the_blocks_of_a_cluster_meet_and_keep_their_own_shared_memory(tmp_path):
    body = (
        "__shared__ int shared_own; if (!threadIdx.x) shared_own = in[t] + 1; __syncthreads(); "
        "const int total = Cluster<int>(2).total<Sum>(shared_own); out[t] = total + shared_own;"
    )
    assert run(tmp_path, body, cluster=2) == [35] * 32 + [67] * 32
    with pytest.raises(KernelFault, match="divergent cluster"):
        run(tmp_path, "if (blockIdx.x) out[t] = Cluster<int>(2).total<Sum>(1);", cluster=2)


def test_a_compile_error_names_the_line(tmp_path):
    with pytest.raises(CompileError, match=r"probe0\.cu:4"):
        run(tmp_path, "out[t] = undeclared;")


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang_builds_the_same_kernels(python):
    script = """
import torch, tuned_kernels as kernels
torch.manual_seed(0)
print(kernels.softmax(kernels.randn(4, dtype=torch.float64, device="cpu"), 0))
"""
    assert python("-c", script, CXX="clang++").stdout == python("-c", script, CXX="g++").stdout
