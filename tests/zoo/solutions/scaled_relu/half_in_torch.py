"""right: it replaces only the ReLU."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return 2 * scaled_max(x.contiguous(), 1.0, 0.0)
