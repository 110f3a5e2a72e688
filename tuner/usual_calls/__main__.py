"""Prints the usual calls as a workload file."""

from tuned_kernels.tuning.workload import file_text
from tuner.usual_calls import usual_calls

print(file_text(usual_calls()), end="")
