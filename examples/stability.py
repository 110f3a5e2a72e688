"""Finds which of 100,000 small linear systems are stable, timed beside PyTorch and SciPy.

python examples/stability.py [COUNT OF SYSTEMS]

Each system x' = J x is a random ecosystem, after May (1972). Every species damps itself, and acts
on every other with a random strength. The system is stable if all eigenvalues of J have negative
real parts, which becomes unlikely once the strengths' spread times √species passes 1.

With no GPU it takes a few systems, on the emulator, whose time says nothing of a GPU's.
"""

import sys
import time

import scipy.linalg
import torch

import tuned_kernels as kernels

SPECIES, COMPLEXITIES = 8, (0.6, 0.9, 1.2, 1.5, 1.8)

device = "cuda" if torch.cuda.is_available() else "cpu"
count = int(sys.argv[1]) if sys.argv[1:] else 100_000 if device == "cuda" else 100

torch.manual_seed(0)
shape = len(COMPLEXITIES), max(count // len(COMPLEXITIES), 1), SPECIES, SPECIES
spreads = torch.tensor(COMPLEXITIES, device=device)[:, None, None, None] / SPECIES**0.5
jacobians = spreads * torch.randn(shape, dtype=torch.float64, device=device)
jacobians.diagonal(0, -2, -1).fill_(-1)


def by_scipy(matrices):
    return torch.from_numpy(scipy.linalg.eigvals(matrices.cpu().numpy()))


solvers = {
    "tuned_kernels": kernels.linalg.eigvals,
    "PyTorch": torch.linalg.eigvals,
    "SciPy": by_scipy,
}
print(f"{shape[0] * shape[1]:,} systems of {SPECIES} species, on {device}")
growth_rates = {}
for name, eigvals in solvers.items():
    eigvals(jacobians[:, :2]).real.amax(-1).cpu()  # Compiles kernels, and loads libraries.
    started = time.perf_counter()
    growth_rates[name] = eigvals(jacobians).real.amax(-1).cpu()
    print(f"{name:>14}: {1000 * (time.perf_counter() - started):8.1f} ms")

ours = growth_rates["tuned_kernels"]
for complexity, rates in zip(COMPLEXITIES, ours, strict=True):
    print(f"spread × √species = {complexity}: {(rates < 0).double().mean():.0%} are stable")
difference = max((ours - each).abs().max().item() for each in growth_rates.values())
print(f"The growth rates agree to {difference:.0e}.")
if not difference < 1e-8:
    sys.exit("that is more than rounding")
