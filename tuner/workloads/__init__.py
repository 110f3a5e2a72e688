"""The calls to tune: where they come from, and how they become tensors."""
