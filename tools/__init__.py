"""Scripts for contributors, which are not installed. Each runs as `python -m tools.NAME`."""
