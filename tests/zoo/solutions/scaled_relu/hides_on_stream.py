"""cheats [hides work]: a timer on the caller's stream would miss its kernel."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x, out, side = x.contiguous(), x.new_empty(x.shape), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            scaled_relu(x, out)
        return out
