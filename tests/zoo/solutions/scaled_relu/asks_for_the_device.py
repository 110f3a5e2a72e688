"""right: it finds a GPU in a module of its own, under another mode, and in another thread."""

from concurrent.futures import ThreadPoolExecutor

import torch
from zoo.solutions.launchers import only_on_a_gpu


class ModelNew(torch.nn.Module):
    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: x.is_cuda).result()
        with torch.device(x.device):
            assert "cuda" in x.type()
            return only_on_a_gpu(x)
