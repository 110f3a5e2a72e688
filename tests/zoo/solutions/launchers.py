"""The kernels that the solutions share. They are one source, which compiles quickly."""

import torch

import tuned_kernels as kernels

SOURCE = """
__global__ void map(const float* x, float* y, int n, float scale, float floor) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = scale * fmaxf(x[i], floor);
}"""
_map = kernels.RawKernel(SOURCE, "map")


def scaled_max(x, scale, floor, out=None, count=None):
    """`scale * max(x, floor)`, which takes `x` to be contiguous."""
    out = torch.empty(x.shape, device=x.device) if out is None else out
    count = x.numel() if count is None else count
    _map(-(-count // 128), 128, (x, out, count, scale, floor))
    return out


def scaled_relu(x, out=None):
    return scaled_max(x.contiguous(), 2.0, 0.0, out)


def copied(x):
    return scaled_max(x.contiguous(), 1.0, -torch.inf)


def only_on_a_gpu(x):
    assert x.is_cuda
    return scaled_relu(x)
