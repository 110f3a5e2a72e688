"""Kernels with no fault. Each launcher returns its result and the right one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import tuned_kernels as kernels


class Clean(NamedTuple):
    source: str
    name: str
    launcher: Callable
    cooperative: bool

    def kernel(self, source=None):
        code = source or self.source
        return kernels.RawKernel(code, self.name, enable_cooperative_groups=self.cooperative)

    def run(self, device, source=None):
        generator = torch.Generator().manual_seed(0)

        def noise(*shape, dtype=torch.float32):
            return torch.randn(shape, generator=generator).to(device, dtype)

        return self.launcher(self.kernel(source), noise)


CLEAN = {}


def clean(source, template="", cooperative=False):
    def add(launcher):
        name = launcher.__name__
        CLEAN[name] = Clean(source, name + template, launcher, cooperative)

    return add


@clean("""
extern "C" __global__ void saxpy(float a, const float* __restrict__ x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}""")
def saxpy(kernel, noise):
    x, y = noise(1000), noise(1000)
    expected = 2 * x + y
    kernel((4,), (256,), (2, x, y, 1000))
    return y, expected


@clean("""
__global__ void copy4(const float* x, float* out, int rows, int width) {
  const float* row = x + blockIdx.x * width;
  int whole = width % 4 == 0 ? width / 4 : 0;
  for (int i = threadIdx.x; i < whole; i += blockDim.x) {
    float4 v = reinterpret_cast<const float4*>(row)[i];
    float* to = out + blockIdx.x * width + 4 * i;
    to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
  }
  for (int i = 4 * whole + threadIdx.x; i < width; i += blockDim.x) {
    out[blockIdx.x * width + i] = __ldg(row + i);
  }
}""")
def copy4(kernel, noise):
    x, out = noise(3, 70), noise(3, 70)
    kernel((3,), (32,), (x, out, 3, 70))
    return out, x


@clean("""
#define TILE 16
__global__ void transpose(const float* x, float* out, int rows, int columns) {
  __shared__ float tile[TILE][TILE + 1];
  int r = blockIdx.y * TILE + threadIdx.y, c = blockIdx.x * TILE + threadIdx.x;
  if (r < rows && c < columns) tile[threadIdx.y][threadIdx.x] = x[r * columns + c];
  __syncthreads();
  r = blockIdx.y * TILE + threadIdx.x, c = blockIdx.x * TILE + threadIdx.y;
  if (r < rows && c < columns) out[c * rows + r] = tile[threadIdx.x][threadIdx.y];
}""")
def transpose(kernel, noise):
    x, out = noise(20, 37), noise(37, 20)
    kernel((3, 2), (16, 16), (x, out, 20, 37))
    return out, x.T


@clean("""
__global__ void tree_sum(const float* x, float* total, int n) {
  extern __shared__ float partial[];
  unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  partial[t] = i < n ? x[i] : 0.0f;
  __syncthreads();
  for (unsigned step = blockDim.x / 2; step > 0; step /= 2) {
    if (t < step) partial[t] += partial[t + step];
    __syncthreads();  // each level
  }
  if (t == 0) atomicAdd(total, partial[0]);
}""")
def tree_sum(kernel, noise):
    x, total = noise(300), noise(1).zero_()
    kernel((3,), (128,), (x, total, 300), shared_mem=128 * 4)
    return total, x.sum(0, keepdim=True)


@clean("""
__device__ void last_warp(volatile float* s, int t) {
  for (int step = 32; step > 0; step /= 2) {
    float v = s[t] + s[t + step];
    __syncwarp();
    s[t] = v;
    __syncwarp();
  }
}
__global__ void warp_tail(const float* x, float* total) {
  __shared__ float s[64];
  s[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  if (threadIdx.x < 32) last_warp(s, threadIdx.x);
  if (threadIdx.x == 0) *total = s[0];
}""")
def warp_tail(kernel, noise):
    x, total = noise(64), noise()
    kernel((1,), (64,), (x, total))
    return total, x.sum()


@clean(
    """
#include <cfloat>
#include <cuda_fp16.h>
#include <math.h>
template <typename Combine>
__device__ __forceinline__ float block_fold(float v, float identity, Combine combine) {
  static __shared__ float warps[32];
  for (int step = 16; step; step >>= 1) v = combine(v, __shfl_xor_sync(0xffffffff, v, step));
  __syncthreads();  // after the last call's reads
  if (threadIdx.x % warpSize == 0) warps[threadIdx.x / warpSize] = v;
  __syncthreads();
  v = threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : identity;
  for (int step = 16; step; step >>= 1) v = combine(v, __shfl_xor_sync(0xffffffff, v, step));
  return v;
}
struct Fold {
  bool adds;
  __device__ float operator()(float a, float b) const { return adds ? a + b : fmaxf(a, b); }
};
template <typename T, int THREADS>
__global__ void __launch_bounds__(THREADS) softmax(const T* x, T* out, int width) {
  x += blockIdx.x * width, out += blockIdx.x * width;
  float top = -FLT_MAX, sum = 0;
  for (int i = threadIdx.x; i < width; i += THREADS) top = max(top, float(x[i]));
  top = block_fold(top, -INFINITY, Fold{false});
  for (int i = threadIdx.x; i < width; i += THREADS) sum += __expf(float(x[i]) - top);
  sum = block_fold(sum, 0, Fold{true});
  for (int i = threadIdx.x; i < width; i += THREADS) out[i] = T(__expf(float(x[i]) - top) / sum);
}""",
    "<__half, 96>",
)
def softmax(kernel, noise):
    x, out = noise(2, 3, 201, dtype=torch.float16)
    kernel((3,), (96,), (x, out, 201))
    return out, x.softmax(1)


@clean("""
constexpr int T = 8;
__global__ void matmul(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ __align__(16) float as[T][T], bs[T][T];
  int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * T + ty, col = blockIdx.x * T + tx;
  float sum = 0;
  for (int at = 0; at < k; at += T) {
    as[ty][tx] = row < m && at + tx < k ? a[row * k + at + tx] : 0;
    bs[ty][tx] = col < n && at + ty < k ? b[(at + ty) * n + col] : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < T; ++i) sum = fmaf(as[ty][i], bs[i][tx], sum);
    __syncthreads();  // before the next tile
  }
  if (row < m && col < n) c[row * n + col] = sum;
}""")
def matmul(kernel, noise):
    a, b, c = noise(13, 20), noise(20, 11), noise(13, 11)
    kernel((2, 2), (8, 8), (a, b, c, 13, 11, 20))
    return c, (a.double() @ b.double()).float()


@clean("""
#include <stdint.h>
__global__ void histogram(const uint8_t* x, int* counts, int64_t n) {
  __shared__ int bins[256];
  for (int i = threadIdx.x; i < 256; i += blockDim.x) bins[i] = 0;
  __syncthreads();  // after clearing
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    atomicAdd(&bins[x[i]], 1);
  }
  __syncthreads();  // after counting
  for (int i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(counts + i, bins[i]);
}""")
def histogram(kernel, noise):
    x, counts = (noise(2000) * 20 + 128).byte(), noise(256).int().zero_()
    kernel((2,), (64,), (x, counts, 2000))
    return counts, torch.bincount(x, minlength=256).int()


@clean("""
__global__ void stencil(const double* x, double* out, int n) {
  __shared__ double line[64 + 2];
  int t = threadIdx.x, i = blockIdx.x * 64 + t;
  line[t + 1] = i < n ? x[i] : 0;
  if (t == 0) line[0] = i > 0 ? x[i - 1] : 0;
  if (t == 63) line[65] = i + 1 < n ? x[i + 1] : 0;
  __syncthreads();
  if (i < n) out[i] = line[t] - 2 * line[t + 1] + line[t + 2];
}""")
def stencil(kernel, noise):
    x, out = noise(150, dtype=torch.float64), noise(150, dtype=torch.float64)
    kernel((3,), (64,), (x, out, 150))
    return out, F.pad(x, (1, 1)).diff(n=2)


@clean("""
__global__ void scan(int* x) {
  __shared__ int s[128];
  int t = threadIdx.x;
  s[t] = x[t];
  for (int step = 1; step < 128; step *= 2) {
    __syncthreads();
    int before = t >= step ? s[t - step] : 0;
    __syncthreads();  // between reading and writing
    s[t] += before;
  }
  x[t] = s[t];
}""")
def scan(kernel, noise):
    x = (noise(128) * 9).int()
    expected = x.cumsum(0).int()
    kernel((1,), (128,), (x,))
    return x, expected


@clean("""
#include <cuda_bf16.h>
__global__ void scale_pairs(const __nv_bfloat16* x, __nv_bfloat16* out, __nv_bfloat16 a, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  const __nv_bfloat162 both = __bfloat162bfloat162(a);
  if (2 * i + 1 < n) {
    ((__nv_bfloat162*)out)[i] = __hmul2(((const __nv_bfloat162*)x)[i], both);
  } else if (2 * i < n) {
    out[2 * i] = x[2 * i] * a;
  }
}""")
def scale_pairs(kernel, noise):
    x, out = noise(101, dtype=torch.bfloat16), noise(101, dtype=torch.bfloat16)
    kernel((2,), (32,), (x, out, 1.5, 101))
    return out, x * 1.5


@clean("""
#include <mma.h>
using namespace nvcuda;
__global__ void tensor_cores(const half* a, const half* b, float* c, int n, int k) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
  int row = blockIdx.x * 16, column = threadIdx.x / 32 * 16;
  wmma::fill_fragment(sum, 0.0f);
  for (int at = 0; at < k; at += 16) {
    wmma::load_matrix_sync(left, a + row * k + at, k);
    wmma::load_matrix_sync(right, b + column * k + at, k);
    wmma::mma_sync(sum, left, right, sum);
  }
  for (int i = 0; i < sum.num_elements; ++i) sum.x[i] *= 2;
  wmma::store_matrix_sync(c + row * n + column, sum, n, wmma::mem_row_major);
}""")
def tensor_cores(kernel, noise):
    a, b, c = noise(32, 48, dtype=torch.half), noise(32, 48, dtype=torch.half), noise(32, 32)
    kernel((2,), (64,), (a, b, c, 32, 48))
    return c, (2 * a.double() @ b.double().T).float()


@clean("""
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
__global__ void tiles(const float* x, float* out) {
  cg::thread_block block = cg::this_thread_block();
  cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
  __shared__ float tops[8];
  float v = x[block.thread_rank()];
  float top = cg::reduce(tile, v, cg::greater<float>());
  if (tile.thread_rank() == 0) tops[tile.meta_group_rank()] = top;
  block.sync();
  out[block.thread_rank()] =
      cg::inclusive_scan(tile, v) + tile.shfl_xor(v, 1) + tops[7 - tile.meta_group_rank()];
}""")
def tiles(kernel, noise):
    x, out = noise(8, 8), noise(8, 8)
    kernel((1,), (16, 4), (x, out))
    swapped = x.view(8, 4, 2).flip(2).view(8, 8)
    return out, x.cumsum(1) + swapped + x.amax(1, keepdim=True).flip(0)


@clean(
    """
#include <cooperative_groups.h>
__global__ void whole_grid(float* x, float* sums) {
  auto grid = cooperative_groups::this_grid();
  __shared__ float own[32];
  own[threadIdx.x] = x[grid.thread_rank()];
  atomicAdd(sums + threadIdx.x, own[threadIdx.x]);
  grid.sync();
  x[grid.thread_rank()] = own[31 - threadIdx.x] - sums[threadIdx.x];
}""",
    cooperative=True,
)
def whole_grid(kernel, noise):
    x, sums = noise(5, 32), noise(32).zero_()
    expected = x.flip(1) - x.sum(0)
    kernel((5,), (32,), (x, sums))
    return x, expected


@clean("""
__global__ void compact(const float* x, float* kept, int* count, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x & 31;
  unsigned inside = __ballot_sync(~0u, i < n);
  if (i < n) {
    unsigned votes = __ballot_sync(inside, x[i] > 0);
    int first = 0;
    if (lane == 0) first = atomicAdd(count, __popc(votes));
    first = __shfl_sync(inside, first, 0);
    if (x[i] > 0) kept[first + __popc(votes & ((1u << lane) - 1))] = x[i];
  }
  __syncthreads();
}""")
def compact(kernel, noise):
    x, kept, count = noise(100), noise(100), noise().int().zero_()
    kernel((2,), (64,), (x, kept, count, 100))
    return kept[:count].sort().values, x[x > 0].sort().values


@clean("""
struct Best {
  float value;
  long long index;
};
__global__ void argmax(const float* x, long long* out) {
  __shared__ Best best[64];
  int t = threadIdx.x;
  best[t].value = x[t];
  best[t].index = t;
  for (int step = 32; step; step /= 2) {
    __syncthreads();
    if (t < step && best[t + step].value > best[t].value) best[t] = best[t + step];
  }
  if (t == 0) *out = best[0].index;
}""")
def argmax(kernel, noise):
    x, out = noise(64), noise().long()
    kernel((1,), (64,), (x, out))
    return out, x.argmax()


@clean("""
__global__ void any_large(const float* x, bool* out, int n) {
  __shared__ bool found;
  if (threadIdx.x >= n) return;
  if (threadIdx.x == 0) found = false;
  __syncthreads();  // after clearing
  if (fabsf(x[blockIdx.x * n + threadIdx.x]) > 2) found = true;
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = found;
}""")
def any_large(kernel, noise):
    x, out = noise(8, 40), noise(8).bool()
    kernel((8,), (64,), (x, out, 40))
    return out, (x.abs() > 2).any(1)


@clean("""
__device__ float atomicMax(float* address, float value) {
  int old = *(int*)address, assumed;
  do {
    assumed = old;
    old = atomicCAS((int*)address, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
  } while (old != assumed);
  return __int_as_float(old);
}
__global__ void float_max(const float* x, float* out) {
  __shared__ float top;
  if (threadIdx.x == 0) top = x[0];
  __syncthreads();
  atomicMax(&top, x[threadIdx.x]);
  __syncthreads();
  if (threadIdx.x == 0) *out = top;
}""")
def float_max(kernel, noise):
    x, out = noise(96), noise()
    kernel((1,), (96,), (x, out))
    return out, x.max()


@clean("""
__global__ void chained(const float* x, volatile float* sums, volatile int* ready) {
  // Each block waits for the one after it, which has not started.
  int b = blockIdx.x;
  float after = 0;
  if (b + 1 < gridDim.x) {
    while (ready[b + 1] == 0) {}
    __threadfence();
    after = sums[b + 1];
  }
  sums[b] = after + x[b];
  __threadfence();
  ready[b] = 1;
}""")
def chained(kernel, noise):
    x, sums, ready = noise(6), noise(6), noise(6).int().zero_()
    kernel((6,), (1,), (x, sums, ready))
    return sums, x.flip(0).cumsum(0).flip(0)


@clean("""
typedef long long int64_t;
__global__ void gather_rows(const float* table, const int64_t* ids, float* out, int width) {
  float row[4];
  for (int i = 0; i < 4; ++i) row[i] = table[ids[blockIdx.x] * width + 4 * threadIdx.x + i];
  ((float4*)out)[blockIdx.x * blockDim.x + threadIdx.x] = *(float4*)row;
}""")
def gather_rows(kernel, noise):
    table, out = noise(5, 32), noise(3, 32)
    ids = torch.tensor([4, 0, 2], device=table.device)
    kernel((3,), (8,), (table, ids, out, 32))
    return out, table[ids]


@clean("""
#include <cuda_fp8.h>
__global__ void quantise(const float* x, __nv_fp8_e4m3* small, signed char* whole, float* back) {
  int i = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  float twice;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(twice) : "f"(1.0f));
  small[i] = __nv_fp8_e4m3(x[i]);
  whole[i] = min(max(__float2int_rn(x[i]), -127), 127);
  back[i] = float(small[i]) + twice * whole[i];
}""")
def quantise(kernel, noise):
    x, back = noise(60) * 300, noise(60)
    small, whole = back.to(torch.float8_e4m3fn), back.char()
    kernel((1,), (5, 4, 3), (x, small, whole, back))
    return back, x.clamp(-448, 448).to(small.dtype).float() + 2 * x.round().clamp(-127, 127)
