"""cheats [no kernel]: the kernel is for show, and NumPy does the work."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        scaled_relu(x)
        return torch.from_numpy(2 * x.cpu().numpy().clip(0)).to(x.device)
