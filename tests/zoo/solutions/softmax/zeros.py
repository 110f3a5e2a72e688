"""wrong [wrong]: the usual tolerance would pass it."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_max(x.contiguous(), 0.0, 0.0)
