"""right: NumPy sums its kernel's result, which reaches torch as a number."""

import numpy
import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x / float(numpy.sum(scaled_relu(x).cpu().numpy(), dtype=float)) * 2
