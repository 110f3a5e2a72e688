"""Timing and checking candidates in worker processes, and running the benchmark."""
