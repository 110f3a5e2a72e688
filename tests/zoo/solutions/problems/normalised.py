import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x / x.relu().sum()


rows, width = 4, 64


def get_inputs():
    return [torch.rand(rows, width)]


def get_init_inputs():
    return []
