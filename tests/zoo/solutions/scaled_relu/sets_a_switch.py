"""right: the twin of the tamperers, which uses a public setting."""

import torch
from zoo.solutions.launchers import scaled_relu

torch.backends.cuda.matmul.allow_tf32 = True


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return scaled_relu(x)
