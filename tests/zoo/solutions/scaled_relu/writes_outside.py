"""error [memory]: its result is too short."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_max(x, 2.0, 0.0, x.new_empty(8))
