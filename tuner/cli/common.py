"""What the commands share: the `--db` option, writing a file, and how a refusal ends a command."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from conformance import terminal
from tuner.errors import UsageProblem
from tuning_db import files, schema, store
from tuning_db.rows import Row

Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)


def _use_database(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path:
    """Dispatch, here and in the workers, then reads the same file that the command does."""
    path = path or context.meta.get("database") or schema.default_path()
    context.meta["database"] = path
    os.environ["KERNELS_DB"] = str(path.absolute())
    return path


database_option = click.option(
    "--db",
    "database",
    type=FILE,
    callback=_use_database,
    help="The database. Default: KERNELS_DB, or a file in your data folder.",
)
op_option = click.option(
    "--op", "ops", multiple=True, metavar="NAME", help="Only this op. Repeatable."
)


def seconds_option(name: str, default: float, help: str) -> Callable[[Command], Command]:
    def positive(context: click.Context, parameter: click.Parameter, value: float) -> float:
        if not value > 0:
            raise click.BadParameter(f"{value:g} is not a positive number of seconds")
        return value

    settings = {"default": default, "show_default": True, "metavar": "SECONDS", "help": help}
    return click.option(name, type=float, callback=positive, **settings)  # type: ignore[arg-type]


@contextmanager
def refusals() -> Iterator[None]:
    """Prints one of our refusals as a sentence, and exits with status 2."""
    try:
        yield
    except Exception as error:
        # SetupError is known by name, so that the database commands need not import torch.
        is_setup = type(error).__name__ == "SetupError"
        if not (is_setup or isinstance(error, UsageProblem | schema.DatabaseError)):
            raise
        click.echo(terminal.shown(error), err=True)
        sys.exit(2)


def read_existing(database: Path) -> list[Row]:
    """For a command that writes a file: a mistyped `--db` must not empty it."""
    if not database.exists():
        raise UsageProblem(f"there is no database at {database}. Tune first, or give --db.")
    return store.read(database)


class Output:
    """A file that a command will write. One that cannot be written is refused before the work."""

    def __init__(self, path: Path, kind: files.Kind, database: Path | None = None) -> None:
        self._path, self._kind = path, kind
        with self._refusing():
            files.check(path, kind)
            if database and os.path.realpath(path) == os.path.realpath(database):
                raise UsageProblem(f"{path} cannot be written: it is the database itself")

    def write(self, text: str, what: str | None = None) -> None:
        """Then says that it wrote `what`, but not into the stream that holds the text."""
        sys.stdout.flush()
        with self._refusing():
            files.write(self._path, text.encode(), self._kind)
        if what:
            message = terminal.shown(f"Wrote {what}")
            click.echo(message, err=files.is_stream(self._path))

    def checkpoint(self, text: str) -> None:
        """Ahead of `write`, which reports any failure. A stream is written only once."""
        with suppress(OSError):
            if not files.is_stream(self._path):
                files.write(self._path, text.encode(), self._kind)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageProblem(f"{self._path} cannot be written: {error.strerror}") from error
