"""Ways to decide what is right where no bound was written down for the op."""
