"""right: its kernel's result reaches torch as a list."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x / torch.tensor(scaled_relu(x).tolist(), device=x.device).sum() * 2
