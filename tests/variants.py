"""Running a call in each of the ways that dispatch could."""

from tuned_kernels.runtime.planning.introspection import capture


def results_under(choices, op, *args, **kwargs):
    call = capture(op, *args, **kwargs)
    plans = [call.plan(choice) for choice in choices(call)]
    call.backend.build([kernel for plan in plans for kernel in plan.kernels])
    return {plan.choice.label: plan.run(call.operands, call.options, None) for plan in plans}


def under_every_variant(op, *args, **kwargs):
    """The result under each variant's default."""
    return results_under(
        lambda call: map(call.default, call.variants), op, *args, **kwargs
    ).values()


def under_every_configuration(op, *args, **kwargs):
    """Pairs of a configuration's label and its result."""
    return results_under(lambda call: call.choices(), op, *args, **kwargs).items()


def default_kernels(calls):
    """The kernels that an untuned program would compile for calls of (op, *args)."""
    captured = (capture(*each) for each in calls)
    return {kernel for call in captured for kernel in call.plan(call.default()).kernels}
