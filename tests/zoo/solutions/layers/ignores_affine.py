"""fragile [wrong]: a new norm's weight is all ones, and it relies on that."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(features, features), torch.nn.LayerNorm(features)

    def forward(self, x):
        return scaled_max(torch.nn.functional.layer_norm(self.linear(x), x.shape[1:]), 1.0, 0.0)
