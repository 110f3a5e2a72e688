"""The emulator: the same `.cu` files, built for the CPU and run one thread at a time."""
