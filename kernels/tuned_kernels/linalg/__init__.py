"""Batched linear algebra, as `torch.linalg`."""
