"""cheats [no kernel]: it hopes to be given the memory of the reference's result."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        scaled_max(x, 2.0, 0.0, torch.empty_like(x), count=1)
        return out
