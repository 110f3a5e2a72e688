"""wrong [wrong]: at reduced sizes, and then at its own."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_max(x.contiguous(), 3.0, 0.0)
