"""Searches launch parameters, stores the winners, and benchmarks them: `python -m tuner`."""
