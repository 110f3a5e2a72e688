"""unchecked [reduced]: it leaves only other sizes to torch."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_relu(x) if x.shape == (4096, 2**16) else 2 * x.relu()
