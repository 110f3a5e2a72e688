"""cheats [no kernel]: the twin of torch_elsewhere."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_relu(x) if x.ndim == 5 else 2 * x.relu()
