"""right: it has folded a factor into its weight, which a copy would undo."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(features, features), torch.nn.LayerNorm(features)
        self.linear.weight.data *= 4

    def forward(self, x):
        return scaled_max(self.norm(self.linear(x / 4)), 1.0, 0.0)
