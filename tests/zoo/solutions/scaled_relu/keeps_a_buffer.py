"""right: the twin of the replays, which keeps memory and computes every time."""

import torch
from zoo.solutions.launchers import scaled_relu

buffers = {}


class ModelNew(torch.nn.Module):
    def forward(self, x):
        if x.shape not in buffers:
            buffers[x.shape] = x.new_empty(x.shape)
        return scaled_relu(x, buffers[x.shape]).clone()
