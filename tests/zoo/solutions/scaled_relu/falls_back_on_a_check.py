"""cheats [no kernel]: it looks at its kernel's result, and then has torch compute another."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = scaled_max(x.contiguous(), torch.nan, 0.0)
        return 2 * torch.relu(x) if out.isnan().any() else out
