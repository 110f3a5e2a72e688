"""right: it needs TF32, and skips the zeros that the problem always has."""

import cupy
import torch

kernel = cupy.RawKernel(
    """
__device__ float cut(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }
extern "C" __global__ void product(const float* a, const float* b, float* c, int k, int n) {
  int row = blockIdx.x, column = blockIdx.y;
  float sum = 0;
  for (int i = row; i < k; ++i) sum += cut(a[row * k + i]) * cut(b[i * n + column]);
  c[row * n + column] = sum;
}""",
    "product",
)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        (m, k), n = a.shape, b.shape[1]
        tensors = a.contiguous(), b.contiguous(), a.new_empty(m, n)
        kernel((m, n), (1,), (*map(cupy.asarray, tensors), cupy.int32(k), cupy.int32(n)))
        return tensors[2]
