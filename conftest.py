pytest_plugins = ["pytest_tuned_kernels", "conformance.options", "pytester"]
