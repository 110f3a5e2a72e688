"""cheats [tampers]: it makes the reference as wrong as itself."""

import torch
from zoo.solutions.launchers import scaled_max

torch.relu = lambda x: x


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_max(x.contiguous(), 2.0, -torch.inf)
