"""right: it keeps the weight in its own layout."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        linear, self.norm = torch.nn.Linear(features, features), torch.nn.LayerNorm(features)
        self.weight, self.bias = torch.nn.Parameter(linear.weight.T.contiguous()), linear.bias

    def forward(self, x):
        return scaled_max(self.norm(x @ self.weight + self.bias), 1.0, 0.0)
