"""right: one kernel, on contiguous memory."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_relu(x)
