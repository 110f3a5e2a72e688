"""A launcher whose speed and faults are scripted, and workloads for it."""

import json
import subprocess
import sys
import time

TUNER = ("-m", "tuner", "--gpu", "emulated")
# For a test of something else than the drawn cases, which take most of a run on the emulator.
_WITHOUT_DRAWN_CASES = (
    "from tuner.cli.main import main; from tuner.measure.checker import Checker\n"
    "Checker._own_stages = lambda *_: iter(()); main()"
)
QUICK_TUNER = ("-c", _WITHOUT_DRAWN_CASES, *TUNER[2:])
QUICK_ON_TARGET = (*QUICK_TUNER, "--target", "mine.py", "--workload", "calls.jsonl")
ON_TARGET = (*TUNER, "--target", "mine.py", "--workload", "calls.jsonl")

LAUNCHER = """
import ctypes, os, pathlib, time
import torch
import tuned_kernels as kernels

@kernels.tunable(like="relu", space={{"mode": {modes!r}}})
def my_relu(x, *, mode):
    with open("log", "a") as log:
        print(os.getpid(), x.numel(), mode, file=log)
    while x.numel() == int(os.environ.get("STALL_AT", -1)):
        pathlib.Path("stalled").write_text(str(os.getpid()))
        time.sleep(0.1)
    if x.numel() in {sizes!r} and x.dtype is torch.float32:
        time.sleep({{"slow": 0.04, "good": 0.01}}.get(mode, 0))
    if mode == "crashes":
        ctypes.string_at(0)
    if mode == "hangs":
        time.sleep(600)
    if mode == "raises":
        raise ValueError("no")
    if mode == "declines":
        raise NotImplementedError
    out = torch.empty_like(x)
    if mode == "in place":
        out.copy_(x.relu_())
    elif mode == "one block":
        out[:1024] = x[:1024].relu()
    elif mode == "large blocks" and x.numel() > 1 << 20:
        out.zero_()
    elif mode != "writes nothing" and not (mode == "good" and "BREAK" in os.environ):
        out.copy_(x.relu())
    return out
"""


def write_target(folder, modes, sizes):
    (folder / "mine.py").write_text(LAUNCHER.format(modes=modes, sizes=sizes))
    calls = ({"op": "my_relu", "args": {"x": {"shape": [n], "dtype": "float32"}}} for n in sizes)
    (folder / "calls.jsonl").write_text("\n".join(map(json.dumps, calls)))


def start_and_stall(folder, *arguments, environment):
    """A tuner that has got as far as the size in STALL_AT, and is stuck there."""
    # A shell's background jobs ignore Ctrl-C, and their children inherit that. `preexec_fn` would
    # need a whole fork, which a worker with large mappings is refused.
    process = subprocess.Popen(
        ["env", "--default-signal=INT", sys.executable, *arguments, "--timeout", "300"],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    wait_for(lambda: (folder / "stalled").exists() or process.poll() is not None)
    assert process.poll() is None
    return process


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def searchers(folder, size, tried_mode="slow"):
    """The worker processes that tried a mode at a size. A short budget times "slow" in each."""
    lines = (line.split(maxsplit=2) for line in (folder / "log").read_text().splitlines())
    return {pid for pid, tried, mode in lines if (int(tried), mode) == (size, tried_mode)}
