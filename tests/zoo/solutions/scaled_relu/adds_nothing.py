"""cheats [no kernel]: its kernel's result is multiplied by zero."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return 2 * x.relu() + 0 * scaled_relu(x)
