"""Groups of cases as pytest tests. Each runs in a worker, so a crash fails one test."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Unpack

import pytest
import torch

from conformance.checking import check_settings
from conformance.claims import Claims
from conformance.engine.campaign import Campaign, RunsCases
from conformance.engine.devices import WrongMachine, choose_device
from conformance.engine.groups import groups, runs_at
from conformance.engine.remote import Locator, RemoteRunner
from conformance.engine.report import Failure, Report
from conformance.engine.runner import CaseRunner
from conformance.engine.worker import Worker
from conformance.pytest_support.targets import locate
from conformance.subjects import make_subject
from tuned_kernels import SetupError
from tuned_kernels.runtime.cards import card_named, requested_card
from tuned_kernels.runtime.op import OPS


@dataclass(frozen=True)
class Settings:
    device: torch.device
    depth: str
    seed: int

    @classmethod
    def of(
        cls,
        config: pytest.Config,
        device: str | torch.device | None = None,
        depth: str | None = None,
        seed: int | None = None,
    ) -> Settings:
        """What a suite fixes, and for the rest, what the command line says."""
        depth = depth or option(config, "depth") or "quick"
        seed = (option(config, "seed") or 0) if seed is None else seed
        check_settings(depth, seed)
        asked_for = _device_asked_for(config)
        return cls(choose_device(device or asked_for), depth, seed)


def _device_asked_for(config: pytest.Config) -> str | None:
    device, card = option(config, "device"), option(config, "emulate")
    if card is None:
        requested_card()  # A misspelt KERNELS_CARD is refused here, and not by each case.
        return device
    card_named(card, "--emulate")
    if device not in (None, "cpu"):
        raise ValueError(
            f"--emulate {card} runs on the CPU, and cannot go with --device {device}. To hold a "
            f"GPU to that card's limits, leave it out and set KERNELS_CARD={card}."
        )
    return "cpu"


def option(config: pytest.Config, name: str) -> Any:
    """None where the option was not given, or the plugin is not installed."""
    return config.getoption(f"conformance_{name}", None)


@dataclass
class _Session:
    """What one pytest process keeps between tests."""

    selected_groups: set[str]
    worker: Worker | None = None
    campaigns: dict[Locator, tuple[Campaign, str]] = field(default_factory=dict)


_SESSION = pytest.StashKey[_Session]()


def suite(
    fn: Callable[..., Any],
    *,
    device: str | torch.device | None = None,
    depth: str | None = None,
    seed: int | None = None,
    **claims: Unpack[Claims],
) -> Callable[..., None]:
    """Turns `check` into pytest tests, one for each dtype and layout.

        test_mine = conformance.suite(my_softmax, like="softmax")

    The cases run in a worker process, so a crash or a hang fails only one test. The worker imports
    your test module to find the suite. So assign the result at the top level of that module, to a
    name that starts with `test_`.

    The arguments that are not listed here have the same meaning as in `check`.

    Args:
        fn: The kernel, as any callable on torch tensors.
        device: `"cuda"` or `"cpu"`. The default comes from `--conformance-device`.
        depth: `"quick"` or `"full"`. The default comes from `--conformance-depth`.
        seed: Selects the cases. The default comes from `--conformance-seed`.

    Returns:
        A parametrized test function.
    """
    subject = make_subject(fn, **claims)
    check_settings(depth or "quick", seed or 0)

    @pytest.mark.parametrize("group", [g.id for g in groups(subject, "full", every_variant=True)])
    def test(request: pytest.FixtureRequest, group: str) -> None:
        __tracebackhide__ = True
        settings = Settings.of(request.config, device, depth, seed)
        owners = [request.cls.__qualname__] if request.cls else []
        locator = locate(request.module, ".".join([*owners, request.node.originalname]))
        run_group(request, locator, group, settings)

    test.subject = subject  # type: ignore[attr-defined]
    return test


def run_group(
    request: pytest.FixtureRequest, locator: Locator, group_id: str, settings: Settings
) -> None:
    """Runs one group as the current test, and records it for the summary."""
    campaign, back_end = _campaign(request, locator, settings)
    group = next((group for group in campaign.groups if group.id == group_id), None)
    if group is None or not runs_at(group, settings.depth, settings.device):
        pytest.skip("it runs at full depth" + (" on a GPU" if group else ""))
    report, failure = Report(campaign.subject.name, back_end), None
    try:
        campaign.run(group, report)
    except Failure as caught:
        failure = caught

    name = campaign.subject.spec.name if campaign.subject.is_ours else locator.names[-1]
    lacking = _beyond_the_card(report.unrunnable)
    record = {
        "kernel": name,
        "back_end": back_end,
        "checked": report.by_dtype,
        "declined": report.declined.total(),
        "variants": sorted({variant for _, variant in report.variants}),
        "unrunnable": sorted({variant for _, variant in report.unrunnable - lacking}),
        "lacking": sorted({variant for _, variant in lacking}),
        "failed": failure and (group.pins.get("dtype") or "other"),
    }
    request.node.user_properties.append(("tuned-kernels", json.dumps(record)))
    if failure:
        pytest.fail(str(failure), pytrace=False)
    if not report.checked:
        pytest.skip(f"declined by {next(iter(report.declined))}")


def _beyond_the_card(variants: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Those that need a feature which the card that was asked for does not have."""
    card = requested_card()
    return {
        (op, name) for op, name in variants if card and not OPS[op].variants[name].supports(card)
    }


def _campaign(
    request: pytest.FixtureRequest, locator: Locator, settings: Settings
) -> tuple[Campaign, str]:
    config = request.config
    if _SESSION not in config.stash:
        calls = (getattr(item, "callspec", None) for item in request.session.items)
        config.stash[_SESSION] = _Session({str(each.params.get("group")) for each in calls if each})
    session = config.stash[_SESSION]
    if locator not in session.campaigns:
        subject, device = locator.find(*locator.names), settings.device
        runner: RunsCases = CaseRunner(subject, device, every_variant=True)
        if not option(config, "in_process"):
            if session.worker is None:
                session.worker = Worker("conformance.engine.remote")
                config.add_cleanup(session.worker.close)
            timeout = option(config, "timeout") or 60.0
            runner = RemoteRunner(
                session.worker, locator, device, every_variant=True, timeout=timeout
            )
        campaign = Campaign(
            subject,
            runner,
            device,
            depth=settings.depth,
            seed=settings.seed,
            every_variant=True,
            selected=session.selected_groups,
        )
        try:
            session.campaigns[locator] = campaign, runner.back_end()
        except (SetupError, WrongMachine) as error:
            pytest.exit(str(error), returncode=2)
    return session.campaigns[locator]
