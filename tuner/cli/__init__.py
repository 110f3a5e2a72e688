"""The commands of `python -m tuner`."""
