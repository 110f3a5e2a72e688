"""wrong [wrong]: by far less than the usual tolerance."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_max(x.contiguous(), 2.001, 0.0)
