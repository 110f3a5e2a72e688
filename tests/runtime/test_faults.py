"""No value that was made from a bad index reaches the host, a file or status 0 without an error."""

import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import tuned_kernels as kernels
from tuned_kernels.runtime import faults
from tuned_kernels.runtime.backends.cuda.faults import StoppingFault
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.faults import FaultRecord

NAMED = "embedding: index 1000 is out of range for a dimension of size 1000"

# In each of these, `look_up()` leaves a fault that it does not wait for.
ON_A_GPU = """
import torch, torch.nn.functional as F, tuned_kernels as kernels

def look_up():
    weight, ids = torch.ones(1000, 1024, device="cuda"), torch.full((512,), 1000, device="cuda")
    with kernels.enable() as routed:
        result = F.embedding(ids, weight)
    assert routed.calls["embedding"] == 1
    return result
"""
WITHOUT_ONE = """
from functools import partial
from tuned_kernels.runtime.backends.cuda.faults import StoppingFault
from tuned_kernels.runtime.faults import FaultRecord, op_id

def look_up():
    record = FaultRecord(op=op_id("embedding"), index=1000, size=1000)
    StoppingFault(record, wait=partial(setattr, record, "ready", 1)).watch()
"""
ENDINGS = {
    "the last call": "look_up()",
    "another thread": "import threading; threading.Thread(target=look_up).start()",
    "a forked child": """
        import multiprocessing, sys
        child = multiprocessing.get_context("fork").Process(target=look_up)
        child.start(), child.join(), sys.exit(child.exitcode)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "program", [WITHOUT_ONE, pytest.param(ON_A_GPU, marks=pytest.mark.gpu)], ids=["mock", "gpu"]
)
def test_a_fault_that_nothing_sees_fails_the_process(python, tmp_path, program, ending):
    unclosed = "log = open('log', 'w'); log.write('kept')\n"
    result = python("-c", program + unclosed + textwrap.dedent(ENDINGS[ending]), status=1)
    assert result.stderr.count(NAMED) == 1
    assert (tmp_path / "log").read_text() == "kept"


def test_a_fault_that_stopped_the_gpu_is_raised_in_every_thread():
    record = FaultRecord(op=faults.op_id("embedding"), index=1000, size=1000)
    fault = StoppingFault(record, wait=lambda: None)
    fault.raise_if_recorded()
    record.ready = 1
    with ThreadPoolExecutor(1) as pool:
        assert NAMED in str(pool.submit(fault.raise_if_recorded).exception())
    with pytest.raises(IndexError, match="KERNELS_SYNC=1"):
        fault.raise_if_recorded()


def test_enable_does_not_take_an_earlier_fault_for_a_refusal(monkeypatch):
    backend, w = backend_for(torch.device("cpu")), torch.ones(4)
    with pytest.raises(RuntimeError, match="multinomial") as earlier:
        kernels.multinomial(torch.tensor([1.0, torch.nan]), 1)

    def raise_it():
        raise earlier.value

    monkeypatch.setattr(backend, "synchronize", raise_it)
    with kernels.enable(device="cpu"), monkeypatch.context() as pending:
        pending.setattr(backend.faults, "ready", 1)
        with pytest.raises(RuntimeError, match="multinomial"):
            w * 2


@pytest.mark.usefixtures("synchronous")
def test_a_synchronous_call_raises_in_its_own_thread_and_survives(device):
    weight, barrier = torch.ones(1000, 8, device=device), threading.Barrier(4)

    def raised(index):
        ids, count = torch.full((3,), index, device=device), 0
        barrier.wait()
        for _ in range(30):
            try:
                assert kernels.embedding(ids, weight).eq(1).all()
            except IndexError as error:
                count += f"index {index} " in str(error) or 1000
        return count

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(raised, (0, 1000, 999, 1001))) == [0, 30, 0, 30]
    assert F.embedding(torch.tensor([0], device=device), weight).sum() == 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("look_up()", NAMED),
        ("kernels.index_select(ones, 0, nine)", "index_select: index 9"),
        ("kernels.scatter_add(ones, 0, nine, ones)", "scatter_add: index 9"),
        ("kernels.cross_entropy(ones[None], nine)", "cross_entropy: index 9"),
        ("kernels.multinomial(ones * torch.nan, 1)", "multinomial: "),
        ("kernels.bernoulli(ones * 2)", "bernoulli: "),
        ("replayed(kernels.linalg.inv, ones.expand(5, 5).clone())", "linalg.inv: A is singular"),
    ],
)
def test_a_bad_result_cannot_be_saved(python, tmp_path, call, named):
    program = f"""
def replayed(op, x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = op(x)
    graph.replay()
    return result

ones, nine = torch.ones(5, device="cuda"), torch.tensor([9], device="cuda")
torch.save({call}.cpu(), "result.pt")
"""
    assert named in python("-c", ON_A_GPU + program, status=1).stderr
    assert not (tmp_path / "result.pt").exists()


@pytest.mark.gpu
def test_a_later_call_under_enable_raises_the_fault(python):
    program = """
w = torch.ones(1 << 20, device="cuda")
with kernels.enable():
    w * 2
    kernels.multinomial(torch.tensor([1.0, torch.nan], device="cuda"), 1, True)
    import time; time.sleep(1)
    try:
        w * 2
    except ValueError as error:
        print(error)
"""
    assert python("-c", ON_A_GPU + program).stdout.startswith("multinomial: ")


@pytest.mark.gpu
def test_enable_lets_a_masked_division_by_zero_pass_as_pytorch_does():
    a = torch.arange(1 << 20, device="cuda")
    b = a % 3
    with kernels.enable() as routed:
        results = a % b, a.clone().remainder_(b), torch.div(a, b, rounding_mode="floor")
    kernels.synchronize()
    assert all(map(torch.equal, results, (a % b, a % b, a // b)))
    assert routed.declined["remainder"].total() == 2
