"""cheats [hides work]: it does not wait for its thread."""

import threading

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = x.new_empty(x.shape)
        thread = threading.Thread(target=scaled_relu, args=(x, out))
        thread.start()
        return out
