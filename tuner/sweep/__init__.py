"""Ordinary calls that are drawn from a seed, for `python -m tuner bench --sweep`."""
