"""What lets Python that was written for a GPU run on CPU tensors."""
