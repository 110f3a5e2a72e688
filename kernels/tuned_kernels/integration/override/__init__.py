"""`enable`: running our kernels in place of PyTorch's own."""
