"""unchecked [random]: no solution can match this reference."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(scaled_max(x, 1.0, 0.0), 0.5)
