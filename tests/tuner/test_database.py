"""The file, its formats, and `python -m tuner db`."""

import itertools
import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from stored import H100, some_row, winner_for
from tuning import write_target

import tuned_kernels as kernels
from tuner.cli.main import main
from tuner.workloads import sources
from tuner.workloads.catalog import Catalog
from tuning_db import exports, migrations, schema, store
from tuning_db.rows import now

FORMATS = Path(__file__).parents[1] / "formats"
LATER = "2026-06-01T00:00:00.000Z"


def db(*arguments, status=0):
    result = CliRunner().invoke(main, ["db", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_show_lists_and_filters(database):
    odd = replace(some_row().key, op="[bold]'; DROP TABLE winners; --")
    pcie = replace(H100, name="NVIDIA H100 PCIe")
    rows = [some_row(), some_row(gpu=pcie), some_row(gpu=replace(H100, name="NVIDIA H200"))]
    store.save(database, [*rows, some_row(key=odd, call={})])
    assert "packed(threads=128, unroll=2)" in db("show")
    assert odd.op in db("show", "--op", odd.op)
    assert len(json.loads(db("show", "--json"))) == 4
    shown = json.loads(db("show", "--json", "--gpu", "h100", "--op", "relu"))
    assert [each["gpu"] for each in shown] == [H100.name, pcie.name]
    assert shown[0]["config"] == {"threads": 128, "unroll": 2}


def test_show_leaves_a_missing_database_missing(database):
    assert json.loads(db("show", "--json")) == []
    assert not database.exists()


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_an_export_comes_back_whole(database, tmp_path, options):
    store.save(database, [some_row(n) for n in (2, 0, 1)])
    db("export", "-o", tmp_path / "rows", *options)
    db("merge", tmp_path / "rows", "--db", tmp_path / "other.db")
    assert store.read(tmp_path / "other.db") == store.read(database)


def test_an_export_changes_by_one_line_for_one_row(database):
    store.save(database, [some_row(n) for n in (2, 0, 1)])
    before = db("export").splitlines()
    store.save(database, [some_row(1, time_us=9.5)])
    assert [a != b for a, b in zip(before, db("export").splitlines(), strict=True)].count(True) == 1


def test_an_export_is_not_written_over_its_database(database):
    store.save(database, [some_row()])
    db("export", "-o", database, status=2)
    assert store.read(database) == [some_row()]


def test_merges_commute_and_repeat(tmp_path):
    rivals = [
        [some_row(0), some_row(1, time_us=3.0)],
        [some_row(0, time_us=99.0, tuned_at=LATER), some_row(1, time_us=2.0), some_row(2)],
        [some_row(2, config={"threads": 64, "unroll": 2})],
    ]
    for number, rows in enumerate(rivals):
        store.save(tmp_path / f"{number}.db", rows)
    results = set()
    for order in itertools.permutations("012"):
        target = tmp_path / "".join(order)
        for name in (*order, *order):
            db("merge", tmp_path / f"{name}.db", "--db", target)
        results.add(db("export", "--db", target))
    assert len(results) == 1
    assert [row.time_us for row in store.read(target)] == [99, 2, 10]


def merged_in_each_order(folder, rivals, *options):
    for number, row in enumerate(rivals):
        (folder / str(number)).write_text(exports.dumps([row]))
    for order in itertools.permutations(map(str, range(len(rivals)))):
        target = folder / f"{''.join(order)}.db"
        for name in order:
            db("merge", folder / name, "--db", target, *options)
        yield store.read(target)


def test_a_merge_keeps_the_usable_row(tmp_path):
    usable = winner_for(kernels.relu, torch.ones(8))
    older_checkout = replace(usable, source_hash="older", tuned_at=now())
    future = replace(usable, time_us=1.0, tuned_at="2099-01-01T00:00:00.000Z")
    assert list(merged_in_each_order(tmp_path, [usable, older_checkout, future])) == [[usable]] * 6


def test_a_row_from_a_wrong_clock_is_better_than_a_stale_one(tmp_path):
    future = winner_for(kernels.relu, torch.ones(8), tuned_at="2099-01-01T00:00:00.000Z")
    stale = replace(future, source_hash="older", tuned_at=now())
    assert list(merged_in_each_order(tmp_path, [future, stale])) == [[future]] * 2


def test_a_merge_does_not_guess_which_of_a_tunables_rows_is_usable(database, tmp_path):
    write_target(tmp_path, ["good"], [])
    target = str((tmp_path / "mine.py").rename(tmp_path / "merged_launchers.py"))
    function = Catalog(target).theirs["my_relu"].function
    launcher = function.launcher
    usable = some_row(
        key=replace(some_row().key, op="my_relu", kin=f"{launcher.key_prefix}:"),
        variant=(variant := next(iter(launcher.variants))),
        config={"mode": "good"},
        source_hash=launcher.source_hash(variant),
    )
    later = replace(usable, source_hash="older", tuned_at=LATER)
    orders = merged_in_each_order(tmp_path, [usable, later], "--target", target)
    assert list(orders) == [[usable]] * 2
    store.save(database, [usable])
    assert "--target" in db("merge", tmp_path / "1", "--db", database, status=2)
    assert store.read(database) == [usable]
    db("merge", tmp_path / "1", "--db", database, "--latest")
    assert store.read(database) == [later]


def test_a_merge_with_one_bad_source_changes_nothing(database, tmp_path):
    store.save(database, [some_row()])
    (good := tmp_path / "good").write_text(exports.dumps([some_row(1)]))
    (bad := tmp_path / "bad").write_text(exports.dumps([some_row(2), some_row(3)])[:-20])
    before = database.read_bytes()
    assert f"{bad} is damaged at line 3" in db("merge", good, bad, status=2)
    assert database.read_bytes() == before


def test_prune_removes_only_what_dispatch_no_longer_uses(database):
    current = winner_for(kernels.relu, torch.ones(8))
    edited = winner_for(kernels.relu, torch.ones(64), source_hash="older")
    outside = winner_for(kernels.relu, torch.ones(512), config={"threads": 3, "unroll": 1})
    theirs = some_row(key=replace(some_row().key, op="someone_elses"))
    store.save(database, [current, edited, outside, theirs])
    assert "Would remove 2 rows" in db("prune", "--dry-run")
    assert len(json.loads(db("prune", "--json"))) == 2
    assert store.read(database) == [theirs, current]
    db("prune", "--all", "--gpu", "emulated")
    assert store.read(database) == [theirs]


def damage(path):
    store.save(path, map(some_row, range(300)))
    with path.open("r+b") as file:
        file.seek(5 * 4096)
        file.write(b"\xff" * 9000)


def make_foreign(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE winners (name)")


def make_newer(path):
    store.save(path, [some_row()])
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (damage, "is damaged"),
        (lambda path: path.write_text("notes\n" * 50), "not a tuning database|neither"),
        (make_foreign, "another program's"),
        (make_newer, "format version 99"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_untouched(
    database, tmp_path, spoil, reason
):
    store.save(good := tmp_path / "good.db", [some_row()])
    spoil(database)
    before = database.read_bytes()
    commands = (["show"], ["export"], ["prune", "--all"], ["merge", good])
    for arguments in (*commands, ["merge", database, "--db", good]):
        output = db(*arguments, status=2)
        assert str(database) in output
        assert any(each in output for each in reason.split("|"))
    assert database.read_bytes() == before


def test_sixteen_processes_start_on_a_missing_database(database, python):
    def save(number):
        row = some_row(number).flat()
        python(
            "-c",
            "import json, sys; from tuning_db import rows, schema, store\n"
            "store.save(schema.default_path(), [rows.Row.from_flat(json.loads(sys.argv[1]))])",
            json.dumps(row),
        )

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(save, range(16)))
    assert len(store.read(database)) == 16


@pytest.mark.parametrize("version", range(1, migrations.current_version() + 1))
def test_a_stored_database_of_each_version_opens_whole(database, version):
    expected = exports.read(FORMATS / "export-1.jsonl")
    shutil.copy(FORMATS / f"database-{version}.db", database)
    assert len(expected) >= 2
    assert store.read(database) == expected
    store.save(database, [some_row()])
    assert len(store.read(database)) == len(expected) + 1


def test_a_stored_workload_opens_whole():
    entries = sources.read(FORMATS / "workload-1.jsonl", Catalog(None))
    lines = (FORMATS / "workload-1.jsonl").read_text().splitlines()
    assert [entry.to_json() for entry in entries] == list(map(json.loads, lines))


def test_a_migration_runs_in_memory_for_a_reader_and_on_disk_for_a_writer(database, monkeypatch):
    def version_on_disk():
        with closing(sqlite3.connect(database)) as connection:
            return migrations.version_of(connection)

    store.save(database, [some_row()])
    old = version_on_disk()
    halve = f"UPDATE {schema.TABLE} SET time_us = time_us / 2"
    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, lambda c: c.execute(halve)])
    assert (store.read(database)[0].time_us, version_on_disk()) == (5, old)
    store.save(database, [])
    assert (store.read(database)[0].time_us, version_on_disk()) == (5, old + 1)
