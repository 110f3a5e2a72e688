"""error [build]: a name is misspelt."""

import cupy
import torch
from zoo.solutions.launchers import SOURCE


class ModelNew(torch.nn.Module):
    def forward(self, x):
        cupy.RawKernel(SOURCE.replace("fmaxf", "fmax_f"), "map")((1,), (1,), (x, x, 0, 0, 0))
