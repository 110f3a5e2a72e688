"""Which of our ops the suite crosses fully, in every dtype and layout and under every variant.

Ops that share a kernel template differ only in a formula or a rule, so one of them can answer for
the template's handling of layouts. Crossing them all would compile ten times the kernels.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from pathlib import Path

from conformance.spec import own_specs
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.vendor import Vendor


def templates_by_operation() -> dict[str, set[Path]]:
    """A template is the `.cu` file of a variant."""
    found = defaultdict(set)
    for op in OPS.values():
        for variant in op.variants.values():
            if op.is_built_in and not isinstance(variant, Vendor):
                found[op.operation].add(variant.source)
    return dict(found)


@cache
def fully_crossed() -> frozenset[str]:
    """The ops whose specs are not `light`, and then others until each template has one.

    Those that bring the most new templates come first, and of those the one with the most dtypes.
    """
    specs = own_specs()
    templates = {name: own for name, own in templates_by_operation().items() if name in specs}
    chosen = {name for name in templates if not specs[name].light}
    left = set().union(*templates.values()).difference(*(templates[name] for name in chosen))
    while left:
        name = max(
            sorted(templates), key=lambda n: (len(templates[n] & left), len(specs[n].dtypes))
        )
        chosen.add(name)
        left -= templates[name]
    return frozenset(chosen)
