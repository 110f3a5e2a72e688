"""Times and memory traffic, as the tuner, the benchmark and the judge all measure them."""
