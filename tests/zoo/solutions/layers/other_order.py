"""right: its weights have other names, and draw other numbers from the seed."""

import torch
from zoo.solutions.launchers import scaled_max


class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        torch.rand(3)
        self.ln, self.fc = torch.nn.LayerNorm(features), torch.nn.Linear(features, features)

    def forward(self, x):
        return scaled_max(self.ln(self.fc(x)), 1.0, 0.0)
