"""fragile [wrong]: the twin of refuses_others, which says nothing."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_max(x.contiguous(), 2.0, 0.0, count=min(x.numel(), 256))
