"""right: the twin of hides_on_thread."""

import threading

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = x.new_empty(x.shape)
        thread = threading.Thread(target=scaled_relu, args=(x, out))
        thread.start()
        thread.join()
        return out
