import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.elu(x)


rows, width = 4, 64


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return []
