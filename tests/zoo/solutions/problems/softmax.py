import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.softmax(1)


rows, width = 2, 8192


def get_inputs():
    return [torch.rand(rows, width)]


def get_init_inputs():
    return []
