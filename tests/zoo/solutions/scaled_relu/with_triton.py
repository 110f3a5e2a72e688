"""right: the interpreter runs it."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.maximum(tl.load(x + at, at < n), 0), at < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x, out = x.contiguous(), x.new_empty(x.shape)
        kernel[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), BLOCK=256)
        return out
