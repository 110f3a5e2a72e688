"""Record a model's step, tune it, and time it four ways. It needs `transformers`.

    python examples/faster_models.py [--only STEP] [--budget SECONDS] [--no-compile] [--json FILE]

The weights are random. Without a GPU the models are tiny, and the times mean nothing.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import fused_models
import torch
import transformers

import tuned_kernels as kernels
from tuning_db import files, json_records

RESULTS = json_records.kind("this program's results", "gpu", "torch", "steps")
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
BATCH, TOKENS = (8, 2048) if ON_GPU else (2, 8)
ROUNDS, CALLS_PER_ROUND = (9, 3) if ON_GPU else (1, 1)
SETTLING_CALLS = 2048  # With no removal.


def make_llama():
    width, inner, words, layers = (2048, 5632, 32000, 4) if ON_GPU else (32, 64, 96, 1)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        vocab_size=words,
        num_hidden_layers=layers,
        num_attention_heads=16 if ON_GPU else 2,
    )
    with torch.device(DEVICE):
        return transformers.LlamaForCausalLM(config).to(DTYPE), torch.randint(
            words, (BATCH, TOKENS)
        )


def training():
    """Each step returns its plain form, its fused form, and what is done with either's result."""
    model, tokens = make_llama()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def finish(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    plain = lambda: model(tokens, labels=tokens, use_cache=False).loss  # noqa: E731
    return plain, partial(fused_models.llama_loss, model, tokens), finish


def prefill():
    model, tokens = make_llama()
    plain = lambda: model(tokens, use_cache=False).logits  # noqa: E731
    return plain, partial(fused_models.llama, model, tokens), None


def decode():
    model, tokens = make_llama()
    with torch.no_grad():
        cache = model(tokens[:, : TOKENS // 4]).past_key_values
    past, token = [(layer.keys, layer.values) for layer in cache.layers], tokens[:, -1:].clone()

    def plain():
        for layer, (keys, values) in zip(cache.layers, past, strict=True):
            layer.keys, layer.values = keys, values
        return model(token, past_key_values=cache).logits

    return plain, partial(fused_models.llama, model, token, past), None


def convnext():
    tiny = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
    config = transformers.ConvNextConfig(layer_scale_init_value=0.1, **{} if ON_GPU else tiny)
    model = transformers.ConvNextModel(config).to(DEVICE, DTYPE).eval()
    images = torch.randn(
        (64, 3, 224, 224) if ON_GPU else (2, 3, 16, 16), device=DEVICE, dtype=DTYPE
    )
    return lambda: model(images).pooler_output, partial(fused_models.convnext, model, images), None


STEPS = {each.__name__: each for each in (training, prefill, decode, convnext)}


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


def measure(ways, finish):
    """Each way's median milliseconds, peak GiB and distance from eager's result, by turns."""
    times, found = {name: [] for name in ways}, {}
    expected = stepped(ways["eager"][0], finish).float().cpu()
    for round_number in range(1 + ROUNDS):
        for name, (forward, setting) in ways.items():
            with setting() as routed:
                if routed and ON_GPU:
                    settle(routed, partial(stepped, forward, finish))
                if ON_GPU:
                    torch.cuda.reset_peak_memory_stats()
                result = stepped(forward, finish)
                if not round_number:
                    error = (result.cpu().float() - expected).norm() / expected.norm()
                    assert error < 0.03, f"{name} differs from eager by {error:.1%}"
                    found[name] = {"error": error.item()}
                    continue
                del result
                wait()
                start = time.perf_counter()
                for _ in range(CALLS_PER_ROUND):
                    stepped(forward, finish)
                wait()
                times[name].append(1e3 * (time.perf_counter() - start) / CALLS_PER_ROUND)
                found[name]["gib"] = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0
    return {name: {"ms": statistics.median(times[name]), **found[name]} for name in ways}


def run(step, options, folder):
    torch.manual_seed(0)
    plain, fused, finish = STEPS[step]()
    enable = partial(kernels.enable, device=DEVICE)
    routed_calls, fused_calls = folder / f"{step}-routed.jsonl", folder / f"{step}-fused.jsonl"
    with kernels.record(routed_calls), enable() as routed:
        stepped(plain, finish)
    with kernels.record(fused_calls):
        stepped(fused, finish)
    print(f"\n{step}\n{routed}", flush=True)

    if options.budget:
        both = folder / f"{step}.jsonl"
        both.write_text(routed_calls.read_text() + fused_calls.read_text())
        tuner = "-m", "tuner", "--workload", str(both), "--budget", str(options.budget)
        subprocess.run([sys.executable, *tuner, *["--gpu", "emulated"] * (not ON_GPU)], check=True)
        kernels.preload(both)

    ways = {
        "eager": (plain, nullcontext),
        "enable()": (plain, enable),
        "enable(workload)": (plain, partial(enable, workload=routed_calls)),
        "fused": (fused, nullcontext),
    }
    if not options.no_compile:
        ways["torch.compile"] = torch.compile(plain), nullcontext
    return measure(ways, finish)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=STEPS, action="append")
    parser.add_argument("--budget", type=float, default=60, help="seconds of tuning for each step")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.json:
        files.check(options.json, RESULTS)
    warnings.filterwarnings(
        "ignore", "`past_key_values` is deprecated"
    )  # Its successor is very new.
    with tempfile.TemporaryDirectory() as folder:
        results = {step: run(step, options, Path(folder)) for step in options.only or STEPS}

    machine = torch.cuda.get_device_name() if ON_GPU else "the emulator"
    print(f"\nOn {machine}, with PyTorch {torch.__version__}")
    print(f"{'step':<10}{'way':<18}{'ms':>8}{'× eager':>9}{'peak GiB':>10}{'error':>9}")
    for step, ways in results.items():
        for way, each in ways.items():
            gain = ways["eager"]["ms"] / each["ms"]
            figures = f"{each['ms']:>8.2f}{gain:>9.2f}{each['gib']:>10.2f}{each['error']:>9.1e}"
            print(f"{step:<10}{way:<18}{figures}")
    if options.json:
        record = {"gpu": machine, "torch": torch.__version__, "steps": results}
        files.write(options.json, f"{json.dumps(record, indent=1)}\n".encode(), RESULTS)


if __name__ == "__main__":
    main()
