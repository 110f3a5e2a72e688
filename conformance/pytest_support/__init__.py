"""The checker under pytest: its options, the kernels that they select, and their tests."""
