"""Running a user's kernel on CPU tensors, with every access to memory checked.

Our own kernels run on a leaner emulator, in `runtime/backends/emulator/`, which builds thousands of
them in batches. This one builds a kernel at a time, knows its source lines, and finds races.
"""
