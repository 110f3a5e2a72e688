"""unchecked [lacking]: no machine has this compiler."""

import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return __import__("some_other_compiler").run(x)
