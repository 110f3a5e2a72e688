"""Compares the emulator's findings with compute-sanitizer's. It needs a GPU and the CUDA toolkit.

PYTHONPATH=tests python -m zoo.cuda.against_sanitizer
"""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import tuned_kernels as kernels
from zoo.cuda.clean import CLEAN
from zoo.cuda.faulty import FAULTY

KERNELS = {name: (each, each.source) for name, each in CLEAN.items()}
KERNELS |= {name: (CLEAN[each.clean], each.source) for name, each in FAULTY.items()}
NAMES = list(KERNELS)
TOOLS = {
    "memcheck": ["--padding", "256", "--destroy-on-device-error", "kernel"],
    "racecheck": [],
    "synccheck": ["--destroy-on-device-error", "kernel"],
    "initcheck": [],
}
HANG_SECONDS = 6


def launch(numbers):
    """Each kernel is renamed after its number, which the sanitizer's reports then give."""
    torch.zeros(1, device="cuda")
    for number in numbers:
        clean, source = KERNELS[NAMES[number]]
        function = clean.name.partition("<")[0]
        renamed = clean._replace(name=clean.name.replace(function, f"zoo_{number}_"))
        print(f"launching {number}", flush=True)
        signal.alarm(HANG_SECONDS)
        renamed.run("cuda", re.sub(rf"\b{function}\(", f"zoo_{number}_(", source))
        torch.cuda.synchronize()


def reported_by(tool, numbers):
    """Those that it reports, and those that ended the process or hung."""
    reported, lost = set(), {}
    while numbers:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--print-limit", "0", *TOOLS[tool]]
        run = subprocess.run(
            [*sanitizer, sys.executable, "-m", __spec__.name, *map(str, numbers)],
            env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            capture_output=True,
            text=True,
        )
        reported |= set(map(int, re.findall(r"(?m)^=========.*\bzoo_(\d+)_", run.stdout)))
        if not (launched := re.findall(r"launching (\d+)", run.stdout)):
            sys.exit(f"{tool} did not run:\n{run.stdout}{run.stderr}")
        if run.returncode:
            lost[int(launched[-1])] = (run.stderr.strip().splitlines() or ["hung"])[-1]
        numbers = numbers[len(launched) :]
    return reported, lost


def on_the_emulator(name):
    clean, source = KERNELS[name]
    try:
        clean.run("cpu", source)
    except kernels.KernelFault as fault:
        return fault.kind
    return ""


def compare():
    found, notes = {}, {}
    if "initcheck-address-space" in subprocess.getoutput("compute-sanitizer --help"):
        TOOLS["initcheck"] += ["--initcheck-address-space", "all"]  # Or it skips shared memory.
    # Each restart takes seconds, so a kernel meets no further tool once it is reported or hangs.
    for tool in TOOLS:
        left = [number for number in range(len(NAMES)) if number not in found.keys() | notes.keys()]
        with ThreadPoolExecutor() as pool:
            for reported, lost in pool.map(reported_by, [tool] * 4, [left[n::4] for n in range(4)]):
                found |= dict.fromkeys(reported, tool)
                notes |= lost
    ours = dict(enumerate(map(on_the_emulator, NAMES)))
    for number, name in enumerate(NAMES):
        print(f"{name:40}{ours[number]:10}{found.get(number) or notes.get(number, '')}")
    both = sum(bool(ours[number]) for number in found)
    print(f"Of the {len(found)} that compute-sanitizer reports, the emulator finds {both}.")


if __name__ == "__main__":
    launch(list(map(int, sys.argv[1:]))) if sys.argv[1:] else compare()
