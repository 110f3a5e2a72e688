"""right: its kernel's result reaches torch as a number."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x / scaled_relu(x).sum().item() * 2
