"""Kernels on torch's COO, CSR and CSC tensors."""
