"""The CUDA back end: NVRTC compiles, and the driver launches."""
