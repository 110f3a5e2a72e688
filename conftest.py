pytest_plugins = ["pytest_tuned_kernels", "conformance.pytest_support.options", "pytester"]
