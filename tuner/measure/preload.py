"""What the parent of the tuner's workers imports, so that each of them starts at once."""

import tuner.measure.checker
import tuner.measure.worker  # noqa: F401
from conformance.spec import known_specs

known_specs()
