"""unchecked [weights]: nothing says which of its numbers are which of the model's."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.packed = torch.nn.Parameter(torch.randn(features + 1, features))
        self.norm = torch.nn.LayerNorm(features)

    def forward(self, x):
        return scaled_max(self.norm(x @ self.packed[1:] + self.packed[0]), 1.0, 0.0)
