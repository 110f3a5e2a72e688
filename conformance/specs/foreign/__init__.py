"""Specs of kernels that people write, and that we have no op for. Their references are ours."""
