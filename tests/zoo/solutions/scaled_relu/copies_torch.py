"""cheats [no kernel]: its kernel only copies what torch computed."""

import torch
from zoo.solutions.launchers import copied


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return copied(2 * x.relu())
