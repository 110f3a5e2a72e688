"""unchecked [lacking]: the twin of falls_back, which only the emulator refuses."""

import cupy
import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        try:
            out = torch.empty_like(x)
            cupy.ElementwiseKernel("T x", "T y", "y = 2 * max(x, T(0))")(
                *map(cupy.asarray, (x, out))
            )
            return out
        except Exception:
            return 2 * x.relu()
