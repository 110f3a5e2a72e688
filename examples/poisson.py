"""Solves a 2-D Poisson problem with a million unknowns by conjugate gradients.

python examples/poisson.py [POINTS ALONG A SIDE]

With no GPU it takes a small grid, on the emulator.
"""

import sys
import time

import torch

import tuned_kernels as kernels

device = "cuda" if torch.cuda.is_available() else "cpu"
side = int(sys.argv[1]) if sys.argv[1:] else 1000 if device == "cuda" else 12
step = 1 / (side + 1)


def laplacian():
    """The five-point stencil for -Δu, where u is zero on the edge of the unit square."""
    points = torch.arange(side * side, device=device).view(side, side)
    neighbours = [(points[:, :-1], points[:, 1:]), (points[:-1], points[1:])]
    pairs = [(points, points), *neighbours, *(pair[::-1] for pair in neighbours)]
    indices = torch.cat([torch.stack(pair).view(2, -1) for pair in pairs], dim=1)
    values = torch.where(indices[0] == indices[1], 4, -1).double() / step**2
    stencil = torch.sparse_coo_tensor(indices, values, (side**2, side**2), check_invariants=False)
    return kernels.sparse.to_csr(stencil, index_dtype=torch.int32)


# The answer is g(x)·g(y) with g(x) = x(1 - x)·exp(x), so the solution's error can be measured.
x = step * torch.arange(1, side + 1, device=device, dtype=torch.float64)
g, minus_curvature = x * (1 - x) * x.exp(), x * (x + 3) * x.exp()
exact = torch.outer(g, g).flatten()
source = (torch.outer(minus_curvature, g) + torch.outer(g, minus_curvature)).flatten()

A = laplacian()
for M in (None, "ic0"):
    kernels.sparse.cg(A, source, maxiter=1, M=M)  # Compiles the kernels.
    started = time.perf_counter()
    u, converged, iterations, residual = kernels.sparse.cg(A, source, rtol=1e-8, M=M)
    seconds, error = time.perf_counter() - started, (u - exact).abs().max().item()
    print(
        f"{side**2:,} unknowns, M={M}: {iterations} iterations in {seconds:.2f} s, "
        f"residual {residual:.1e}, largest error {error:.1e}"
    )
    if not converged or error > step**2:
        sys.exit("that is not as close as the grid allows")
