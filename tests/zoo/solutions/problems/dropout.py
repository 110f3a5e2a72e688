import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x.relu(), 0.5)


size = 64


def get_inputs():
    return [torch.randn(size)]


def get_init_inputs():
    return []
