"""right: the twin of hides_on_stream."""

import torch
from zoo.solutions.launchers import scaled_relu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x, out, side = x.contiguous(), x.new_empty(x.shape), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            scaled_relu(x, out)
        torch.cuda.current_stream().wait_stream(side)
        return out
