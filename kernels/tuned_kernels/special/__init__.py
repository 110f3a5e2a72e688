"""Special functions, as `torch.special`."""
