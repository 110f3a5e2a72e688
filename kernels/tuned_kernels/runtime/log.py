"""Our loggers. They write only at DEBUG, so they are silent unless a program asks for that.

`KERNELS_LOG=1` sends them to standard error. A call that finds its plan cached logs nothing.
"""

from __future__ import annotations

import logging

from tuned_kernels.runtime.parsing import is_switched_on

_package = logging.getLogger("tuned_kernels")
dispatch = _package.getChild("dispatch")  # Which configuration a new kind of call gets, and why.
enable = _package.getChild("enable")  # Whether `enable` takes a kind of call from PyTorch.
patch = _package.getChild("patch")  # How many of a model's swaps were found to pay.
compiles = _package.getChild("compile")
cache = _package.getChild("cache")  # Kernels that were found on disk.

if is_switched_on("KERNELS_LOG"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))
    _package.addHandler(_handler)
    _package.setLevel(logging.DEBUG)
    _package.propagate = False  # Or a program's own handler would print each line again.
