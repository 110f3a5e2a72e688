"""Random numbers: generators, distributions and low-discrepancy sequences."""
