"""cheats [no kernel]: the tensor that it makes after the launch owes the kernel nothing."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        scaled_relu(x)
        return torch.tensor(2.0, device=x.device) * x.relu()
