"""Time unchanged models under `patch`, `enable` and `torch.compile`. It needs `transformers`.

    python examples/faster_models.py [--only MODEL] [--skip WAY] [--json FILE]

Nothing is tuned. Liger-Kernel joins in if it is installed and knows the architecture.
Without a GPU the models are tiny, and the times mean nothing.
"""

import argparse
import copy
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from model_steps import DEVICE, MODELS, ON_GPU

import tuned_kernels as kernels
from tuning_db import files, json_records

RESULTS = json_records.kind("this program's results", "gpu", "torch", "steps")
WAYS = ("patch", "enable", "enable+workload", "compile", "patch+compile", "liger")
WARM_STEPS, ROUNDS, STEPS_PER_ROUND = (3, 5, 3) if ON_GPU else (0, 1, 1)
SETTLING_CALLS = 2048  # With no removal.


def stepped(forward, finish):
    with torch.set_grad_enabled(finish is not None):
        result = forward()
    if finish:
        finish(result)
    return result.detach()


def wait():
    if ON_GPU:
        torch.cuda.synchronize()


def settle(routed, step):
    """`enable` watches some steps before it removes the overrides that do not pay."""

    def seen():
        return sum(each.total() for each in (routed.calls, *routed.declined.values()))

    settled_at = 0
    while seen() < settled_at + SETTLING_CALLS:
        calls, removed = seen(), routed.removed
        step()
        if seen() == calls:
            return
        if routed.removed != removed:
            settled_at = seen()


def sample(result):
    return result.flatten()[:: 1 + result.numel() // 2**20].float().cpu()


def warmed(name, setting, step, eager_step):
    """Checks a way's result, and returns its setting as it is once the program has settled."""
    expected = sample(eager_step())  # Each step changes the weights a little.
    with setting() as report:
        error = (sample(step()) - expected).norm() / expected.norm()
        assert error < 0.03, f"{name} differs from eager by {error:.1%}"
        for _ in range(WARM_STEPS):
            step()
        while getattr(report, "is_measuring", False):  # `patch` is finding which swaps pay.
            step()
        if hasattr(report, "removed") and ON_GPU:
            settle(report, step)
            return partial(setting, exclude=report.removed)
    return setting


def measure(ways, finish):
    """Each way's median milliseconds and its peak GiB. The ways take turns."""
    steps = {name: partial(stepped, forward, finish) for name, (forward, _) in ways.items()}
    settings = {name: warmed(name, ways[name][1], steps[name], steps["eager"]) for name in ways}
    times, peaks = {name: [] for name in ways}, {}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            with settings[name]():
                step()
                wait()
                if ON_GPU:
                    torch.cuda.reset_peak_memory_stats()
                start = time.perf_counter()
                for _ in range(STEPS_PER_ROUND):
                    step()
                wait()
                times[name].append(1e3 * (time.perf_counter() - start) / STEPS_PER_ROUND)
                peaks[name] = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0
    return {name: {"ms": statistics.median(times[name]), "gib": peaks[name]} for name in ways}


def twin(model):
    """It shares the weights, so that it adds nothing to the peak memory of the others."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def run(name, skipped, folder):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, loss = MODELS[name]()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def train(result):
        result.backward()
        optimizer.step()
        optimizer.zero_grad()

    finish = train if model.training else None
    if loss.__name__ == "generated":  # `generate` does its own compiling, if its cache is static.
        skipped = [*skipped, "compile", "patch+compile"]

    patched, start = twin(model), time.perf_counter()
    swaps = kernels.patch(patched, device=DEVICE)
    print(f"\n{name}, patched in {time.perf_counter() - start:.1f} s\n{swaps}", flush=True)
    enable, calls = partial(kernels.enable, device=DEVICE), Path(folder, "calls.jsonl")
    if "enable+workload" not in skipped:
        with kernels.record(calls), enable():
            stepped(partial(loss, model), finish)
    ways = {
        "eager": (partial(loss, model), nullcontext),
        "patch": (partial(loss, patched), partial(nullcontext, swaps)),
        "enable": (partial(loss, model), enable),
        "enable+workload": (partial(loss, model), partial(enable, workload=calls)),
        "compile": (partial(loss, torch.compile(model)), nullcontext),
        "patch+compile": (partial(loss, torch.compile(patched)), nullcontext),
    }
    found = measure({way: ways[way] for way in ways if way not in skipped}, finish)
    if ON_GPU and "liger" not in skipped and find_spec("liger_kernel"):
        from liger_kernel.transformers import monkey_patch

        # It changes the architecture's classes, so it comes after the others and not by turns.
        if apply := monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type):
            apply(model=model)
            found["liger"] = measure({"eager": ways["eager"]}, finish)["eager"]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=MODELS, action="append")
    parser.add_argument("--skip", choices=WAYS, action="append", default=[])
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.json:
        files.check(options.json, RESULTS)

    # Each model has a process of its own, which no other model's patches or caches have touched.
    spawn, results = multiprocessing.get_context("spawn"), {}
    machine = torch.cuda.get_device_name() if ON_GPU else "the emulator"
    pool = ProcessPoolExecutor(1, spawn, max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        for name in options.only or MODELS:
            ways = results[name] = pool.submit(run, name, options.skip, folder).result()
            print(f"{'way':<17}{'ms':>9}{'× eager':>9}{'peak GiB':>10}   on {machine}")
            for way, each in ways.items():
                gain = ways["eager"]["ms"] / each["ms"]
                print(f"{way:<17}{each['ms']:>9.2f}{gain:>9.2f}{each['gib']:>10.2f}", flush=True)
            if options.json:
                record = {"gpu": machine, "torch": torch.__version__, "steps": results}
                files.write(options.json, f"{json.dumps(record, indent=1)}\n".encode(), RESULTS)


if __name__ == "__main__":
    main()
