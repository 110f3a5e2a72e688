"""Specs for the ops of `tuned_kernels.layout`."""
