"""The manual's tables of facts, each made from the code that it describes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import click
import torch

import pytest_tuned_kernels
from conformance.engine.templates import fully_crossed
from conformance.judge.command import judge
from conformance.oracles.float8 import stores_float8
from conformance.spec import family_of, find_spec
from tuned_kernels.gradients import has_gradient
from tuned_kernels.integration.override.routes import routes
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.registry import DECLARED, OPERATIONS
from tuned_kernels.tuning import space
from tuner.cli.main import main
from tuner.cli.staleness import staleness
from tuning_db import json_records, lookup

# The manual defines these words in reference/operations.md.
_DTYPE_GROUPS: dict[str, Sequence[torch.dtype]] = {
    "floats": dtypes.FLOATS,
    "complex": dtypes.COMPLEX,
    "integers": dtypes.INTEGERS,
    "wide unsigned": dtypes.WIDE_UNSIGNED,
    "float8": dtypes.FLOAT8,
}


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _listed(names: Iterable[str]) -> str:
    return " ".join(f"`{name}`" for name in sorted(names))


def _yes(condition: object) -> str:
    return "yes" if condition else "no"


def _dtype_words(checked: Iterable[torch.dtype]) -> str:
    left, words = list(checked), []
    for word, group in _DTYPE_GROUPS.items():
        if set(group) <= set(left):
            words.append(word)
            left = [each for each in left if each not in group]
    return ", ".join([*words, *map(dtypes.name, left)])


def _operations_of(family: str) -> list[str]:
    if not (names := sorted(name for name in OPERATIONS if family_of(name) == family)):
        raise ValueError(f"there is no family {family!r}")
    return names


def operations(family: str) -> str:
    routed = {name for route in routes() for name in route.operations}
    alike = defaultdict(list)
    for name in _operations_of(family):
        spec = find_spec(name)
        checked = dtypes.with_float8(tuple(spec.dtypes)) if stores_float8(spec) else spec.dtypes
        facts = _dtype_words(checked), _yes(has_gradient(name)), _yes(name in routed)
        alike[facts].append(name)
    header = "ops", "checked in", "gradient", "used by `enable`"
    return markdown(header, ((_listed(names), *facts) for facts, names in alike.items()))


def families() -> str:
    """For each, how many of the ops that users call have a gradient."""
    rows = []
    for family in sorted({str(family_of(name)) for name in OPERATIONS}):
        names = [name for name in _operations_of(family) if not DECLARED[name].is_internal]
        counts = len(names), sum(map(has_gradient, names))
        rows.append((f"[{family}](ops/{family}.md)", *counts))
    return markdown(("family", "ops", "of those, with a gradient"), rows)


def variants(family: str) -> str:
    alike = defaultdict(set)
    for op in OPS.values():
        for name, variant in op.variants.items() if family_of(op.operation) == family else ():
            alike[name, _listed(variant.space) or "none"].add(op.operation)
    every = set().union(*alike.values())
    rows = (
        (f"`{name}`", parameters, "all" if names == every else _listed(names))
        for (name, parameters), names in alike.items()
    )
    return markdown(("variant", "tuned parameters", "ops"), rows)


def crossed() -> str:
    return f"{_listed(fully_crossed())}\n"


def cards() -> str:
    header = ("name", "architecture", "multiprocessors", "L2, MiB")
    rows = (
        (
            *(f"`{name}`", card.arch, card.multiprocessors, card.l2_bytes >> 20),
            *(card.shared_bytes >> 10, _yes(card.max_cluster > 1), _yes(card.has_wgmma)),
        )
        for name, card in CARDS.items()
    )
    return markdown((*header, "shared memory for a block, KiB", "clusters", "`wgmma`"), rows)


def file_limits() -> str:
    limits = {
        "calls or rows": json_records.MAX_RECORDS,
        "lines": json_records.MAX_LINES,
        "characters in a line": json_records.MAX_LINE_LENGTH,
        "bytes": json_records.MAX_BYTES,
        "levels of nesting in a call or a row, in the database too": json_records.MAX_NESTING,
    }
    return markdown(("what", "limit"), ((what, f"{limit:,}") for what, limit in limits.items()))


def space_limits() -> str:
    limits = {
        "legal configurations in a space": space.MOST_CONFIGS,
        "calls of `where`, to find the default or to list the space": space.MOST_QUESTIONS,
    }
    return markdown(("what", "limit"), ((what, f"{limit:,}") for what, limit in limits.items()))


def shipped_rows() -> str:
    is_stale, by_gpu = staleness(), defaultdict(list)
    for row in lookup.shipped_rows():
        by_gpu[row.gpu.name].append(row.key.op in OPS and not is_stale(row))
    rows = ((gpu, len(current), sum(current)) for gpu, current in sorted(by_gpu.items()))
    return markdown(("GPU", "shipped rows", "of those, measured on today's kernels"), rows)


def pytest_options() -> str:
    rows = []
    for name, option in pytest_tuned_kernels.OPTIONS.items():
        value = option.get("metavar", "").replace("|", " or ")
        short = f"`--{name}`" if name in pytest_tuned_kernels.SHORT_OPTIONS else ""
        rows.append((f"`{f'--conformance-{name} {value}'.strip()}`", short, option["help"]))
    return markdown(("option", "short form", "meaning"), rows)


def commands() -> str:
    return _help_of(main, "python -m tuner")


def judge_command() -> str:
    return _help_of(judge, "python -m conformance judge")


def _help_of(program: click.Command, name: str) -> str:
    def sections(context: click.Context) -> Iterator[str]:
        yield f"### `{context.command_path}`\n\n```text\n{context.get_help()}\n```\n"
        for name, command in getattr(context.command, "commands", {}).items():
            yield from sections(click.Context(command, context, name))

    root = click.Context(program, info_name=name, terminal_width=96, max_content_width=96)
    return "\n".join(sections(root))


TABLES: dict[str, Callable[..., str]] = {
    each.__name__: each
    for each in (
        *(operations, families, variants, crossed, cards, file_limits, shipped_rows),
        *(space_limits, pytest_options, commands, judge_command),
    )
}
