"""Tunes a Triton matmul beside `triton.autotune`, and a CUDA stencil beside Kernel Tuner.

pip install triton kernel_tuner
python examples/other_tuners.py [matmul] [stencil]

It needs a GPU. Each tuner has the same space, a process of its own and empty caches. The winners
are then timed by turns. docs/guide/moving.md has the results.
"""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tuned_kernels as kernels


@triton.jit
def matmul_kernel(a, b, out, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Programs go down eight rows of tiles at a time, so that they share operands in L2.
    band, within = tl.program_id(0) // (8 * tl.cdiv(n, BN)), tl.program_id(0) % (8 * tl.cdiv(n, BN))
    height = tl.minimum(tl.cdiv(m, BM) - 8 * band, 8)
    rows = ((8 * band + within % height) * BM + tl.arange(0, BM)).to(tl.int64)[:, None]
    columns = (within // height * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        inner = start + tl.arange(0, BK)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        places = inner.to(tl.int64)[:, None] * n + columns
        right = tl.load(b + places, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


MATMUL_SPACE = [
    triton.Config({"BM": bm, "BN": bn, "BK": bk}, num_warps=warps, num_stages=stages)
    for bm, bn, bk, warps, stages in itertools.product(
        (64, 128, 256), (64, 128, 256), (32, 64, 128), (4, 8), (3, 4)
    )
    # The totals fit in registers, and the stages in shared memory.
    if bm * bn <= 4096 * warps and 2 * stages * bk * (bm + bn) <= 227 * 1024
]


def multiply(kernel, a, b, **config):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    grid = lambda meta: (triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"]),)  # noqa: E731
    kernel[grid](a.contiguous(), b.contiguous(), out, m, n, k, **config)
    return out


@kernels.tunable(
    reference=torch.matmul, shapes=("m k", "k n"), dtypes=[torch.float16], space=MATMUL_SPACE
)
def matmul(a, b, **config):
    return multiply(matmul_kernel, a, b, **config)


def by_triton(a, b):
    kernel = triton.autotune(MATMUL_SPACE, key=["m", "n", "k"])(matmul_kernel)
    multiply(kernel, a, b)
    return kernel.best_config.all_kwargs()


STENCIL = """
__device__ float at(const float* x, int row, int column, int height, int width) {
  bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
  return is_inside ? x[(long long)row * width + column] : 0.0f;
}
extern "C" __global__ void laplace(float* out, const float* x, int h, int w) {
#pragma unroll
  for (int i = 0; i < tile_y; ++i) {
#pragma unroll
    for (int j = 0; j < tile_x; ++j) {
      int r = (blockIdx.y * block_size_y + threadIdx.y) * tile_y + i;
      int c = (blockIdx.x * tile_x + j) * block_size_x + threadIdx.x;
      if (r < h && c < w) {
        out[(long long)r * w + c] = at(x, r - 1, c, h, w) + at(x, r + 1, c, h, w) +
            at(x, r, c - 1, h, w) + at(x, r, c + 1, h, w) - 4 * at(x, r, c, h, w);
      }
    }
  }
}"""
STENCIL_SPACE = {
    "block_size_x": [32, 64, 128, 256, 512],
    "block_size_y": [1, 2, 4, 8, 16, 32],
    "tile_x": [1, 2, 4, 8],
    "tile_y": [1, 2, 4, 8, 16],
}


def laplacian(x):
    p = F.pad(x, (1, 1, 1, 1))
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * x


@functools.cache
def built(**config):
    options = tuple(f"-D{name}={value}" for name, value in config.items())
    return kernels.RawKernel(STENCIL, "laplace", options=options)


@kernels.tunable(
    reference=laplacian,
    inputs={"x": "h w"},
    sizes={"h": range(65536)},  # A grid is at most so high.
    dtypes=[torch.float32],
    space=STENCIL_SPACE,
    where=lambda block_size_x, block_size_y: block_size_x * block_size_y <= 1024,
)
def stencil(x, **config):
    (height, width), out = x.shape, x.new_empty(x.shape)
    block = config["block_size_x"], config["block_size_y"]
    grid = -(-width // (block[0] * config["tile_x"])), -(-height // (block[1] * config["tile_y"]))
    built(**config)(grid, block, (out, x.contiguous(), height, width))
    return out


def by_kernel_tuner(x):
    import kernel_tuner
    import numpy

    values = x.cpu().numpy()
    results, _ = kernel_tuner.tune_kernel(
        "laplace",
        STENCIL,
        x.shape[::-1],
        [numpy.zeros_like(values), values, *map(numpy.int32, x.shape)],
        STENCIL_SPACE,
        grid_div_x=["block_size_x", "tile_x"],
        grid_div_y=["block_size_y", "tile_y"],
        restrictions=["block_size_x * block_size_y <= 1024"],
        lang="cupy",
        quiet=True,
    )
    best = min((x for x in results if isinstance(x.get("time"), float)), key=lambda x: x["time"])
    return {name: int(best[name]) for name in STENCIL_SPACE}


# Each has our launcher, the other tuner, and the shapes and dtype of the call.
RACES = {
    "matmul": (matmul, by_triton, [(4096, 4096)] * 2, torch.float16),
    "stencil": (stencil, by_kernel_tuner, [(8192, 8192)], torch.float32),
}


def arguments(name):
    *_, shapes, dtype = RACES[name]
    return [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]


def tune_here(name, side):
    (launcher, by_other, *_), args = RACES[name], arguments(name)
    start = time.monotonic()
    config = dict(kernels.tune(launcher, *args).config) if side == "ours" else by_other(*args)
    print(json.dumps([time.monotonic() - start, config]))


def tune_apart(name, side):
    with tempfile.TemporaryDirectory() as folder:
        caches = ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "KERNELS_CACHE")
        environment = {each: f"{folder}/{each}" for each in (*caches, "KERNELS_DB")}
        command = sys.executable, __file__, "--tune", name, side
        output = subprocess.check_output(command, env=os.environ | environment, text=True)
    seconds, config = json.loads(output.splitlines()[-1])
    print(f"{name}, {side}: tuned in {seconds:.1f} s, and chose {config}", flush=True)
    return config


def race(name):
    found = {side: tune_apart(name, side) for side in ("ours", "theirs")}
    launcher, args, times = RACES[name][0], arguments(name), {side: [] for side in found}
    for _ in range(7):
        for side, config in found.items():
            work = functools.partial(launcher, *args, **config)
            times[side].append(1e3 * triton.testing.do_bench(work, return_mode="median"))
    for side, each in times.items():
        print(f"{name}, {side}: the winner takes {statistics.median(each):.1f} µs")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--tune"]:
        tune_here(*sys.argv[2:])
    else:
        print(f"On {torch.cuda.get_device_name()}, with {len(os.sched_getaffinity(0))} cores")
        for name in sys.argv[1:] or RACES:
            race(name)
