"""error [crash]: it ends its process."""

import os

import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        os.abort()
