"""A Triton launcher whose parameters come from the tuning database. Needs a GPU.

python examples/tunable_softmax.py      # Records its calls, which use the first value of each list.
python -m tuner --target examples/tunable_softmax.py --workload calls.jsonl
python examples/tunable_softmax.py      # Now they use the winners.
"""

import torch
import triton
import triton.language as tl

import tuned_kernels as kernels


@triton.jit
def softmax_kernel(out, x, width, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.arange(0, BLOCK)
    # Each lane keeps a running maximum, and a sum that it rescales whenever that rises.
    highest = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        at = first + columns
        values = tl.load(x + start + at, mask=at < width, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(highest, values)
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        total = total * tl.exp(highest - shift) + tl.exp(values - shift)
        highest = higher
    row_highest = tl.max(highest, axis=0)
    row_total = tl.sum(total * tl.exp(highest - row_highest), axis=0)
    for first in range(0, width, BLOCK):
        at = first + columns
        values = tl.load(x + start + at, mask=at < width).to(tl.float32)
        tl.store(out + start + at, tl.exp(values - row_highest) / row_total, mask=at < width)


@kernels.tunable(like="softmax", space={"block": [256, 1024, 4096], "warps": [4, 1, 8]})
def my_softmax(x, dim, *, block, warps):
    if x.dtype is torch.float64 or x.ndim == 0 or dim not in (-1, x.ndim - 1):
        raise NotImplementedError("only the last dimension, in float32 arithmetic")
    x = x.resolve_neg().contiguous()
    out = torch.empty_like(x)
    if x.numel():
        width = x.shape[-1]
        softmax_kernel[(x.numel() // width,)](out, x, width, BLOCK=block, num_warps=warps)
    return out


if __name__ == "__main__":
    with kernels.record("calls.jsonl"):
        for shape in ((65536, 1024), (2048, 16384)):
            x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
            my_softmax(x, -1)
            print(list(shape), kernels.explain(my_softmax, x, -1))
