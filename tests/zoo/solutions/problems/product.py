import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


m, k, n = 8, 16, 12


def get_inputs():
    return [torch.randn(m, k).triu(), torch.randn(k, n)]


def get_init_inputs():
    return []
