"""`python -m conformance judge`: verdicts on generated kernels, in their benchmarks' formats."""
