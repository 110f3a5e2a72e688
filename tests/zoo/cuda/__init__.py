"""Small CUDA kernels as users write them: clean ones, and faulty edits of those."""
