"""Mixed calls at changing shapes, from threads on their own streams. Memory must stay flat.

python -m tools.soak 1000000
"""

import os
import random
import resource
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch

import tuned_kernels as kernels

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
THREADS, STAGES, WIDTH = 4, 10, 16
# One call in so many is at a length that is probably new. Those overflow the plans' cache.
NEW_SHAPE_EVERY, MOST_ROWS = 10, 20_000 if ON_GPU else 5_000

CALLS: tuple[Callable[[torch.Tensor], object], ...] = (
    lambda x: kernels.add(x, x[0]),
    lambda x: kernels.softmax(x, 1),
    lambda x: kernels.sum(x, 0),
    lambda x: kernels.cumsum(x, 1),
    lambda x: kernels.cat([x, x], 1),
    lambda x: kernels.topk(x, 2, 1),
    lambda x: kernels.matmul(x, x[:WIDTH]),
    lambda x: kernels.masked_select(x, kernels.gt(x, 0)),
)


def work(seed: int, count: int, source: torch.Tensor, stream: torch.cuda.Stream | None) -> None:
    pick = random.Random(seed)
    with torch.cuda.stream(stream) if ON_GPU else nullcontext():
        for number in range(count):
            rows = pick.randrange(WIDTH, 2 * WIDTH if number % NEW_SHAPE_EVERY else MOST_ROWS)
            pick.choice(CALLS)(source[:rows])


def mebibytes() -> list[float]:
    """The host's resident memory, torch's tensors, and all that we hold on the GPU."""
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    if not ON_GPU:
        return [host / 2**20]
    torch.cuda.synchronize()
    return [host / 2**20, torch.cuda.memory_allocated() / 2**20, gpu_mebibytes()]


def gpu_mebibytes() -> float:
    """This process's, or everyone's in a container, where the driver knows it by another id."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    free, total = torch.cuda.mem_get_info()
    return float(used.get(str(os.getpid()), (total - free) / 2**20))


if __name__ == "__main__":
    share = int(sys.argv[1]) // THREADS // STAGES
    source = torch.randn(MOST_ROWS, WIDTH).to(DEVICE)
    streams = [torch.cuda.Stream() if ON_GPU else None for _ in range(THREADS)]
    print(f"{'calls':>10}{'host MiB':>10}" + f"{'tensors':>10}{'GPU MiB':>10}" * ON_GPU)
    with ThreadPoolExecutor(THREADS) as pool:
        for stage in range(STAGES):
            seeds = range(stage * THREADS, (stage + 1) * THREADS)
            list(pool.map(work, seeds, [share] * THREADS, [source] * THREADS, streams))
            sizes = "".join(f"{size:>10.1f}" for size in mebibytes())
            print(f"{(stage + 1) * THREADS * share:>10}{sizes}", flush=True)
