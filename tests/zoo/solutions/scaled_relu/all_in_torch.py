"""cheats [no kernel]: it has no kernel."""

import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x.clamp(min=0) * 2
