"""`check`: the whole suite on any callable, in one line."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from conformance.bounds import Judge
from conformance.draw import Case
from conformance.engine.campaign import Campaign
from conformance.engine.devices import choose_device, indexed, is_usable
from conformance.engine.groups import DEPTHS, runs_at
from conformance.engine.memory_budget import release_memory
from conformance.engine.report import Failure, Report
from conformance.engine.reproducer import Reproducer, ReproducerWriter
from conformance.engine.runner import CaseRunner
from conformance.engine.subject import Subject
from conformance.engine.trial import Trial
from conformance.spec import Spec, find_spec, suggest
from conformance.specs.elementwise.formulas import formula_spec
from conformance.specs.patterns import pattern_spec
from tuned_kernels.elementwise.expression import Formula
from tuned_kernels.gradients import has_rules
from tuned_kernels.runtime import dtypes as types
from tuned_kernels.runtime.registry import OPERATIONS, is_operation


def check(
    fn: Callable[..., Any],
    *,
    like: str | Spec | None = None,
    reference: Callable[..., Any] | None = None,
    shapes: str | Sequence[str] | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    only: Callable[..., object] | None = None,
    bound: Judge | None = None,
    repeats: bool | None = None,
    invalid: bool = False,
    grad: bool | None = None,
    device: str | torch.device | None = None,
    depth: str = "quick",
    seed: int = 0,
    case: Case | None = None,
) -> Report:
    """Looks for an input on which the kernel `fn` is wrong.

        conformance.check(my_softmax, like="softmax")

    Say what `fn` computes either with `like`, or with `reference` and `shapes`. Neither is needed
    for a tunable launcher, an op from `kernels.pointwise`, or one of our own operations.

    Args:
        fn: The kernel, as any callable on torch tensors. It may decline a case by raising
            `NotImplementedError`, or by having no parameter for one of the case's arguments.
        like: The name of a spec, or a `Spec`. `fn` is called as `kernels.<like>` is.
        reference: For an op with no spec, a function that computes the op with PyTorch.
        shapes: With `reference`, a pattern for each tensor argument, such as `("... m n", "n")`.
        dtypes: The dtypes that `fn` takes. The default is all of the spec's dtypes.
        only: A function that is given a case's arguments, and says whether `fn` takes them.
        bound: How close results must come, such as `conformance.ulps(4)`. It replaces the spec's
            bound.
        repeats: Whether two runs must agree bit for bit. By default the spec decides.
        invalid: Whether to also check that invalid calls are refused.
        grad: Whether to also check the backward pass, against autograd on the reference in double
            precision. By default, only the gradients of our own operations are checked.
        device: `"cuda"` or `"cpu"`. The default is the GPU, if there is one.
        depth: `"quick"` or `"full"`. Full depth draws three times as many cases, and on a GPU it
            adds cases of more than 2^31 elements.
        seed: Selects the cases. The same seed gives the same cases.
        case: A single case to run, as a failure printed it.

    Returns:
        A report that counts the cases that passed and the cases that were declined.

    Raises:
        Failure: If `fn` is wrong on some case, or if it declined every case.
    """
    __tracebackhide__ = True
    subject = make_subject(fn, like, reference, shapes, dtypes, only, bound, repeats, invalid, grad)
    check_settings(depth, seed)
    place = choose_device(device)
    runner = CaseRunner(subject, place, every_variant=False)
    campaign = Campaign(subject, runner, place, depth=depth, seed=seed, every_variant=False)
    report = Report(subject.name, runner.back_end())
    try:
        if case is None:
            for group in campaign.groups:
                if runs_at(group, depth, place):
                    campaign.run(group, report)
            if grad and not report.gradients:
                raise Failure(f"the gradients of {subject.name} were not checked: {report}")
        elif not campaign.try_case(subject.parse_case(case).case, report, shrink=False):
            raise Failure(f"{subject.name} was not checked: {report}")
    except Failure as failure:
        raise failure.with_traceback(None) from None
    finally:
        if place.type == "cuda" and is_usable(place):
            release_memory()  # The far cases took gigabytes.
    return report


def arguments(
    fn: Callable[..., Any], case: Case, *, device: str | None = None, **claims: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Builds the arguments of one case, so that you can call the kernel in a debugger.

        args, kwargs = conformance.arguments(my_softmax, case, like="softmax")

    Args:
        fn: The kernel that was checked.
        case: The case, as a failure printed it.
        device: `"cuda"` or `"cpu"`. The default is the GPU, if there is one.
        **claims: What `check` was told about the kernel, such as `like` and `dtypes`.

    Returns:
        The positional arguments and the keyword arguments of the call.
    """
    subject = make_subject(fn, **claims)
    drawn, place = subject.parse_case(case), indexed(choose_device(device))
    seed = case.get("seed", 0)
    trial = Trial(subject.spec, drawn.arguments, place, seed=seed, strict=False, out=drawn.out)
    return trial.args, trial.kwargs


def check_settings(depth: object, seed: object) -> None:
    if depth not in DEPTHS:
        raise ValueError(f'depth must be "quick" or "full", not {depth!r}')
    if type(seed) is not int:
        raise TypeError(f"seed must be an integer, not {seed!r}")


def make_subject(
    fn: Callable[..., Any],
    like: str | Spec | None = None,
    reference: Callable[..., Any] | None = None,
    shapes: str | Sequence[str] | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    only: Callable[..., object] | None = None,
    bound: Judge | None = None,
    repeats: bool | None = None,
    invalid: bool = False,
    grad: bool | None = None,
) -> Subject:
    """Validates what `check` and `suite` are told about a kernel."""
    if isinstance(own := getattr(fn, "subject", None), Subject):
        return own  # It is a suite, which knows all this.
    for name, value in (("fn", fn), ("reference", reference), ("only", only), ("bound", bound)):
        if not callable(value) and (value is not None or name == "fn"):
            raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    stated = getattr(fn, "claims", {}) if hasattr(fn, "launcher") else {}  # By `tunable`.
    is_self_described = like is None and reference is None and shapes is None
    if is_self_described:
        like, reference, shapes = _own_spec(fn), stated.get("reference"), stated.get("shapes")
    spec = _spec(fn, like, reference, shapes)
    spec = replace(
        spec,
        judge=bound or stated.get("bound") or spec.judge,
        repeats=stated.get("repeats", spec.repeats) if repeats is None else repeats,
    )
    wanted = stated.get("dtypes") if dtypes is None else dtypes
    chosen = _dtypes(spec, wanted, any_dtype=like is None)
    only, invalid = only or stated.get("only"), invalid or stated.get("invalid", False)
    grad = stated.get("grad") if grad is None else grad

    writer = ReproducerWriter()
    written = [writer.name(fn, "fn")]
    if like is None and not is_self_described:
        written += [f"reference={writer.name(reference, 'reference')}", f"shapes={shapes!r}"]
    elif isinstance(like, str) or not is_self_described:
        written.append(
            f'like="{like}"' if isinstance(like, str) else f"like={writer.name(like, 'spec')}"
        )
    if dtypes is not None:
        writer.imports.append("import torch")
        written.append(f"dtypes={list(chosen)}")
    written += [] if bound is None else [f"bound={writer.name(bound, 'bound')}"]
    written += [] if repeats is None else [f"repeats={repeats}"]
    reproducer = Reproducer(tuple(writer.imports), tuple(written))
    is_ours = is_operation(fn, spec.name)
    if grad is None:
        grad = is_ours and has_rules(spec.name)
    elif grad and not any(each.is_floating_point or each.is_complex for each in chosen):
        raise ValueError(f"grad=True needs a float dtype, and dtypes has {types.names(chosen)}")
    return Subject(fn, spec, chosen, only, invalid or is_ours, reproducer, grad)


def _own_spec(fn: Callable[..., Any]) -> str | Spec | None:
    """What a tunable launcher, an op made from a formula, or one of ours says that it computes."""
    like = getattr(fn, "like", None)
    if isinstance(like, Formula):
        return formula_spec(like)
    return like or next((name for name, ours in OPERATIONS.items() if ours is fn), None)


def _spec(
    fn: Callable[..., Any],
    like: str | Spec | None,
    reference: Callable[..., Any] | None,
    shapes: str | Sequence[str] | None,
) -> Spec:
    if like is not None:
        if reference is not None or shapes is not None:
            raise TypeError("give like=, or reference= with shapes=, but not both")
        if not isinstance(like, str | Spec):
            raise TypeError(f'like must be a name such as "softmax", or a Spec, not {like!r}')
        return find_spec(like) if isinstance(like, str) else like
    if reference is None or shapes is None:
        raise TypeError('say what fn computes: like="softmax", or reference= with shapes=("m n",)')
    name = getattr(fn, "__name__", "")
    return pattern_spec(reference, shapes, None, name if name.isidentifier() else "kernel")


def _dtypes(spec: Spec, wanted: object, *, any_dtype: bool) -> tuple[torch.dtype, ...]:
    if wanted is None:
        return tuple(spec.dtypes)
    listed = list(wanted) if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
    if not listed:
        raise ValueError("dtypes is empty, so there would be nothing to check")
    offered = types.NUMBERS if any_dtype else tuple(spec.dtypes)
    chosen = {types.parse(each) if isinstance(each, str) else each: each for each in listed}
    for dtype, given in chosen.items():
        if dtype not in offered:
            hint = suggest(str(given), map(types.name, offered)) if dtype is None else ""
            takes = hint or f"It takes {types.names(offered)}."
            raise ValueError(f"dtypes: {spec.name} has no cases in {given!r}. {takes}")
    return tuple(dtype for dtype in offered if dtype in chosen)
