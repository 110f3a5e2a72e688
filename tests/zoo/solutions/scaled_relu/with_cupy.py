"""right: it takes a GPU for granted, and hands CuPy addresses and arrays."""

import cupy
import torch
from zoo.solutions.launchers import SOURCE

kernel = cupy.RawKernel(f'extern "C" {SOURCE}', "map")


class ModelNew(torch.nn.Module):
    def forward(self, x):
        if not (torch.cuda.is_available() and x.is_cuda and x.device.type == "cuda"):
            return 2 * x.relu()
        x, out = x.cuda().to("cuda:0").contiguous(), torch.empty(x.shape, device="cuda")
        numbers = cupy.int32(x.numel()), cupy.float32(2), cupy.float32(0)
        kernel((x.numel() // 64 + 1,), (64,), (x.data_ptr(), cupy.asarray(out), *numbers))
        torch.cuda.synchronize()
        return out
