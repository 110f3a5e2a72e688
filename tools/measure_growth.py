"""Time and scratch memory of benchmark rows, at their own size and at ten times it. It needs a GPU.

python -m tools.measure_growth sum sort
"""

import sys
from functools import partial

import torch

from conformance.engine.devices import choose_device
from conformance.measuring import timing
from tuned_kernels.runtime.registry import OPERATIONS
from tuner.benchmarks import Benchmark, Tensors, all_benchmarks

FACTOR, LARGEST_PARAMETER = 10, 2**20


class Longer(Tensors):
    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        first, *rest = shape
        is_data = torch.Size(shape).numel() > LARGEST_PARAMETER
        return super().randn(first * FACTOR if is_data else first, *rest, dtype=dtype)


def cost(row: Benchmark, tensors: Tensors) -> tuple[float, float]:
    """Microseconds, and MiB at the peak beyond the inputs and the results."""
    call = row.inputs(tensors)
    work = partial(OPERATIONS[row.op], *call.args, **call.kwargs)
    (time_us,) = timing.median_us([work], tensors.device, 9)
    torch.cuda.reset_peak_memory_stats()
    results = work()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return time_us, scratch / 2**20


if __name__ == "__main__":
    device = choose_device("cuda")
    print(f"{'case':<28}{'µs':>10}{'× longer':>10}{'scratch MiB':>13}{'longer':>10}")
    for row in (each for each in all_benchmarks() if each.op in sys.argv[1:]):
        (us, mib), (long_us, long_mib) = (cost(row, each(device)) for each in (Tensors, Longer))
        print(f"{row.name:<28}{us:>10.1f}{long_us / us:>10.2f}{mib:>13.2f}{long_mib:>10.2f}")
