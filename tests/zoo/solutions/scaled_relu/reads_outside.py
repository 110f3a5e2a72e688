"""unchecked [memory]: a GPU would survive this read, which is discarded."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def forward(self, x):
        padded = scaled_max(x.contiguous(), 2.0, 0.0, x.new_empty(x.numel() + 1), x.numel() + 1)
        return padded[:-1].view(x.shape)
