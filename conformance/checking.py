"""`check`: the whole suite on any callable, in one line."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch

from conformance.claims import Claims
from conformance.draw import Case
from conformance.engine.campaign import Campaign
from conformance.engine.devices import choose_device, indexed, is_usable
from conformance.engine.findings import CannotGoOn, Findings
from conformance.engine.groups import DEPTHS, Group, runs_at
from conformance.engine.memory_budget import release_memory
from conformance.engine.report import Failure, Report
from conformance.engine.runner import CaseRunner
from conformance.engine.trial import REFUSED, BadSpec, Trial
from conformance.engine.triton_compiles import compiling_ahead
from conformance.subjects import make_subject


def check(
    fn: Callable[..., Any],
    *,
    device: str | torch.device | None = None,
    depth: str = "quick",
    seed: int = 0,
    case: Case | None = None,
    stop_at_first: bool = False,
    **claims: Unpack[Claims],
) -> Report:
    """Looks for an input on which the kernel `fn` is wrong.

        conformance.check(my_softmax, like="softmax")

    Say what `fn` computes either with `like`, or with `reference` and one of `example`, `inputs`
    and `shapes`. Neither is needed for a tunable launcher,
    an op from `kernels.pointwise`, or one of our own operations.

    Args:
        fn: The kernel, as any callable on torch tensors. It may decline a case by raising
            `NotImplementedError`, or by having no parameter for one of the case's arguments.
        device: `"cuda"` or `"cpu"`. The default is the GPU, if there is one.
        depth: `"quick"` or `"full"`. Full depth draws three times as many cases, and on a GPU it
            adds cases of more than 2^31 elements.
        seed: Selects the cases. The same seed gives the same cases.
        case: A single case to run, as a failure printed it.
        stop_at_first: Whether to stop at the first finding, and not look for other causes.

    Keyword Args:
        like (str | Spec): The name of a spec, or a `Spec`.
        reference (Callable): For an op with no spec, a PyTorch function or module that computes it.
        example (tuple | dict): The arguments of one call. Dtypes, ranks, tied sizes and the ranges
            of indices are inferred from them, and printed.
        inputs (dict): For each argument in order, a pattern such as `"b h d"`, a
            `conformance.tensor`, a list of options to draw from, or a constant.
        shapes (tuple): A pattern for each argument, if all are plain float tensors.
        sizes (dict): The values that a named size may have, as a number, a list or a range.
        mutates (tuple): The names of the reference's parameters that the op writes to.
        tf32 (bool): Whether a float32 product may use TF32.
        dtypes (list): The dtypes that `fn` takes. The default is all of the spec's, or the
            example's own.
        only (Callable): Is given a case's arguments, and says whether `fn` takes them.
        bound (Callable): How close results must come, such as `conformance.ulps(4)`. It replaces
            the spec's bound.
        repeats (bool): Whether two runs must agree bit for bit. By default the spec decides.
        invalid (bool): Whether to also check that invalid calls are refused.
        grad (bool): Whether to also check the backward pass, against autograd on the reference in
            double precision. By default, only the gradients of our own operations are checked.

    Returns:
        A report that counts the cases that passed and the cases that were declined.

    Raises:
        Failure: If `fn` is wrong on some case, or if it declined every case.
    """
    __tracebackhide__ = True
    subject = make_subject(fn, **claims)
    check_settings(depth, seed)
    place = choose_device(device)
    runner = CaseRunner(subject, place, every_variant=False)
    findings = Findings(subject, runner.run_case, place)
    on_failure = None if stop_at_first or case is not None else findings.add
    campaign = Campaign(
        subject, runner, place, depth=depth, seed=seed, every_variant=False, on_failure=on_failure
    )
    report = Report(subject.name, runner.back_end(), inferred=getattr(subject.spec, "inferred", ""))
    if report.inferred:
        print(f"Inferred from the example: {report.inferred}", file=sys.stderr)
    try:
        if case is not None:
            if not campaign.try_case(subject.parse_case(case).case, report, shrink=False):
                raise Failure(f"{subject.name} was not checked: {report}", report=report)
            return report
        groups = [each for each in campaign.groups if runs_at(each, depth, place)]
        # An offset that overflows may end the CUDA context, and the run with it.
        groups.sort(key=lambda each: each.pins.get("layout") == "far" and place.type == "cuda")
        with compiling_ahead(campaign, groups, place):
            _run_groups(campaign, groups, report)
        if claims.get("grad") and not report.gradients:
            raise Failure(
                f"the gradients of {subject.name} were not checked: {report}", report=report
            )
    except CannotGoOn:
        pass
    except Failure as failure:
        if not findings.distinct:
            _blame_a_reference_that_never_ran(report)
            raise failure.with_traceback(None) from None
    finally:
        if place.type == "cuda" and is_usable(place):
            release_memory()  # The far cases took gigabytes.
    if findings.distinct:
        raise Failure.of(findings.distinct, report)
    return report


def _run_groups(campaign: Campaign, groups: Sequence[Group], report: Report) -> None:
    __tracebackhide__ = True
    shows_progress = sys.stderr.isatty()
    try:
        for number, group in enumerate(groups):
            if shows_progress:
                line = (
                    f"{report.name}: {number}/{len(groups)} groups, {report.checked} cases passed"
                )
                print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            campaign.run(group, report)
    finally:
        if shows_progress:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _blame_a_reference_that_never_ran(report: Report) -> None:
    reasons = [reason for reason, _ in report.declined.most_common()]
    if reasons and not report.checked and all(each.startswith(REFUSED) for each in reasons):
        raise BadSpec(f"no case could run, because of {reasons[0]}") from None


def arguments(
    fn: Callable[..., Any], case: Case, *, device: str | None = None, **claims: Unpack[Claims]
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
