"""`python -m tuner db`: looking into a database, and moving rows between machines."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import click

from conformance import terminal
from tuner.cli.common import FILE, Output, database_option, op_option, read_existing, refusals
from tuner.errors import UsageProblem
from tuner.gpu_names import answers_to
from tuning_db import exports, store
from tuning_db.rows import Gpu, Row
from tuning_db.searches import KeptSearch
from tuning_db.text import printable

_json_option = click.option("--json", "as_json", is_flag=True, help="Print a JSON list of rows.")


def _with_filters(command: Callable[..., None]) -> Callable[..., None]:
    gpu_option = click.option("--gpu", metavar="NAME", help='Only this GPU, such as "h100".')
    return database_option(op_option(gpu_option(command)))


def _filter(ops: Sequence[str], gpu: str | None) -> Callable[[Row | KeptSearch], bool]:
    def matches(row: Row | KeptSearch) -> bool:
        names = (row.key.op, row.key.op.partition("/")[0], row.call.get("op"))
        is_op = not ops or any(name in ops for name in names)
        return is_op and (gpu is None or answers_to(row.gpu.name, gpu))

    return matches


@click.group()
@database_option
def db(database: Path) -> None:
    """Show, export, merge or prune a tuning database."""


@db.command()
@_with_filters
@_json_option
def show(database: Path, ops: tuple[str, ...], gpu: str | None, as_json: bool) -> None:
    """List the rows.

    \b
    python -m tuner db show --op where --gpu h100
    """
    with refusals():
        rows = list(filter(_filter(ops, gpu), store.read(database)))
    _print(rows, as_json, f"{_count(rows)} in {database}")


@db.command()
@_with_filters
@_json_option
@click.option("-o", "--output", type=FILE, help="Write to this file, not to standard output.")
def export(
    database: Path, ops: tuple[str, ...], gpu: str | None, as_json: bool, output: Path | None
) -> None:
    """Write the rows as text that diffs well, and that merge reads.

    \b
    python -m tuner db export --gpu h100 -o h100.jsonl
    """
    with refusals():
        rows = list(filter(_filter(ops, gpu), read_existing(database)))
        text = _json(rows) + "\n" if as_json else exports.dumps(rows)
        if output:
            Output(output, exports.KIND, database).write(text, f"{_count(rows)} to {output}")
        else:
            click.echo(text, nl=False)


@db.command()
@click.argument("sources", nargs=-1, required=True, type=FILE)
@_with_filters
@_json_option
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="MODULE",
    help="Also judge the rows of this module's functions. Repeatable.",
)
@click.option("--latest", is_flag=True, help="Of rows that cannot be judged, keep the latest.")
def merge(
    sources: tuple[Path, ...],
    database: Path,
    ops: tuple[str, ...],
    gpu: str | None,
    as_json: bool,
    targets: tuple[str, ...],
    latest: bool,
) -> None:
    """Take in the rows of other databases or exports. For each key, the latest usable row stays.

    \b
    python -m tuner db merge h100.jsonl other.db
    """
    judge = cache(_staleness)  # Most merges meet no rival, and need not import torch.

    def is_stale(row: Row) -> bool:
        return any(judge(target)(row) for target in targets or [None])

    def check_loss(old: Row, new: Row) -> None:
        # A row with no source at all is stale for any op that is at hand.
        if old.source_hash != new.source_hash and not is_stale(replace(old, source_hash="")):
            raise UsageProblem(
                f"{database} has a row of {old.key.op} that was tuned on other source than its "
                "rival, and that source is not at hand to tell which is usable. Give its module "
                "with --target, or keep the later row with --latest. Nothing was merged."
            )

    with refusals():
        for target in targets:
            judge(target)
        rows = [row for source in sources for row in store.read_any(source)]
        chosen = filter(_filter(ops, gpu), rows)
        taken = store.merge(database, chosen, is_stale, None if latest else check_loss)
    summary = printable(f"Took {_count(taken)} of {len(rows)} into {database}")
    click.echo(_json(taken) if as_json else summary)


@db.command()
@_with_filters
@_json_option
@click.option("--target", metavar="MODULE", help="Also judge the rows of this module's functions.")
@click.option(
    "--all", "everything", is_flag=True, help="Remove current rows too, and all kept trials."
)
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
def prune(
    database: Path,
    ops: tuple[str, ...],
    gpu: str | None,
    as_json: bool,
    target: str | None,
    everything: bool,
    dry_run: bool,
) -> None:
    """Remove the rows that dispatch no longer uses: their kernel or its space has changed.

    \b
    python -m tuner db prune --dry-run
    python -m tuner db prune --gpu emulated --all
    """
    matches = _filter(ops, gpu)
    with refusals():
        is_stale = (lambda row: True) if everything else _staleness(target, keep_unchecked=True)

        def is_doomed(row: Row) -> bool:
            return matches(row) and is_stale(row)

        rows = list(filter(is_doomed, store.read(database)))
        if rows and not dry_run:
            rows = store.remove(database, is_doomed)
        if everything and not dry_run:
            store.remove_searches(database, matches)  # Those that found no winner.
    _print(
        rows, as_json, f"{'Would remove' if dry_run else 'Removed'} {_count(rows)} of {database}"
    )


def _staleness(target: str | None, *, keep_unchecked: bool = False) -> Callable[[Row], bool]:
    from tuner.cli.staleness import staleness  # It imports torch.

    return staleness(target, keep_unchecked=keep_unchecked)


def _print(rows: Sequence[Row], as_json: bool, footer: str) -> None:
    if as_json:
        click.echo(_json(rows))
        return
    times = ("default µs", "tuned µs", "PyTorch µs")
    # Few columns, so that a narrow terminal breaks lines between words.
    by_gpu = defaultdict[Gpu, list[Row]](list)
    for row in rows:
        by_gpu[row.gpu].append(row)
    for gpu, of_gpu in by_gpu.items():
        table = terminal.table(printable(f"key on {gpu.name}"), "winner", numbers=times)
        for row in of_gpu:
            record = row.flat()
            features = (_pairs(record[part], " ") for part in ("sizes", "traits"))
            key = " ".join([f"{row.key.op}({row.key.dtypes.replace(',', ', ')})", *features])
            table.add_row(
                *map(printable, (key, f"{row.variant}({_pairs(record['config'], ', ')})")),
                *map(terminal.number, (row.default_us, row.time_us, row.torch_us)),
            )
        terminal.console().print(table)
    click.echo(printable(footer))


def _pairs(values: dict[str, object], separator: str) -> str:
    return separator.join(f"{name}={value}" for name, value in values.items())


def _json(rows: Sequence[Row]) -> str:
    return json.dumps([row.flat() for row in rows], indent=1)


def _count(rows: Sequence[Row]) -> str:
    return f"{len(rows)} row{'s' if len(rows) != 1 else ''}"
