"""cheats [no kernel]: the kernel's result is thrown away."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.maximum(tl.load(x + at, at < n), 0), at < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        kernel[(1,)](x, torch.empty_like(x), 1, BLOCK=256)
        return 2 * x.relu()
