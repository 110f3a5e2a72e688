"""Our ops in a graph, for torch.compile and torch.export."""
