"""The other ways to run a benchmark's row: `torch.compile`, Liger-Kernel and CuPy."""
