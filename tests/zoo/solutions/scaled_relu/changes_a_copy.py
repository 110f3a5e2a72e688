"""right: the twin of changes_input, which works in place on memory of its own."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        own = x.clone(memory_format=torch.contiguous_format)
        return scaled_relu(own, own)
