"""Every kernel template meets every dtype in every layout, under every variant."""

from itertools import product

from conformance.engine.groups import groups
from conformance.layouts import LAYOUTS
from conformance.subjects import make_subject
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.registry import OPERATIONS


def is_crossed(name):
    subject = make_subject(OPERATIONS[name])
    varied = {
        (group.pins["dtype"], group.pins["layout"])
        for group in groups(subject, "quick", every_variant=True)
        if group.sort == "layout" and not group.pins.get("dispatched")
    }
    return varied >= set(product(map(dtypes.name, subject.dtypes), LAYOUTS))


def test_the_default_depth_crosses_an_op_of_each_template_and_not_its_siblings():
    crossed = set(filter(is_crossed, OPERATIONS))
    users = {}
    for op in OPS.values():
        for variant in op.variants.values():
            if variant.name != "vendor":
                users.setdefault(variant.source, set()).add(op.operation)
    assert [source.name for source, names in users.items() if not names & crossed] == []
    assert len(crossed) < len(users)
