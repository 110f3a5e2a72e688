"""Every writer replaces its file whole, and destroys nothing that is not ours."""

import errno
import fcntl
import json
import os
import resource
import signal
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from processes import ALICE, BOB, STAFF, in_child, names_in, needs_root
from stored import some_row

import tuned_kernels as kernels
from tuner.cli.main import main
from tuner.measure import benchmark, benchmark_run
from tuner.search import replay
from tuner.search.leases import LocalLeases
from tuning_db import exports, files, locks, schema, store

RESULTS = Path(__file__).parents[2] / "docs/results"


def command(*arguments):
    """Raises OSError for a refusal, as `record` does."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code == 2:
        raise OSError(result.output)
    assert result.exit_code == 0, result.output


def save(path):
    try:
        store.save(path, map(some_row, range(3)))
    except schema.DatabaseError as error:
        raise OSError(error) from None


def record(path):
    with kernels.record(path):
        kernels.relu(torch.ones(2))


WRITERS = {
    "database": save,
    "record": record,
    "export": lambda path: command("db", "export", "-o", path),
    "export --json": lambda path: command("db", "export", "--json", "-o", path),
    "report": lambda path: command("report", "-o", path),
    "bench --record": lambda path: command("bench", "--op", "where", "--record", path),
    "bench --json": lambda path: command("bench", "--json", path),
    "replay": lambda path: command("replay", "--measure", path),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
each_library_writer = pytest.mark.parametrize("write", [save, record])


@pytest.fixture
def path(tmp_path, database, monkeypatch):
    """A missing file in an empty folder. What needs a GPU gives the published figures."""
    store.save(database, [some_row(torch_us=None)])
    results = json.loads((RESULTS / "h100.json").read_text())
    table = (RESULTS / "search-tables.jsonl").read_text().splitlines(keepends=True)[0]
    monkeypatch.setattr(benchmark, "choose_device", lambda gpu: None)
    monkeypatch.setattr(benchmark_run, "run", lambda *args, **kwargs: results)
    monkeypatch.setattr(replay, "measure_tables", lambda: table)
    monkeypatch.setattr(replay, "print_comparison", lambda *args: None)
    (tmp_path / "out").mkdir()
    return tmp_path / "out/file"


@pytest.fixture
def shared_folder():
    """Other users cannot reach pytest's folders."""
    kernels.relu(torch.ones(2))
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 0, STAFF)
        Path(folder).chmod(0o2775)
        yield Path(folder)


def owner_group_mode(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@each_writer
def test_a_file_of_ours_is_replaced_through_its_link_and_keeps_its_mode(write, path):
    (link := path.with_name("link")).symlink_to(path.name)
    write(link)
    path.chmod(0o640)
    with path.open("rb") as old:
        write(link)
        assert not os.path.samestat(os.fstat(old.fileno()), path.stat())
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert names_in(path.parent) == ["file", "link"]


@each_writer
@pytest.mark.parametrize("text", ["# Notes\n", '{"version": 1, "name": "mine"}', "[1, 2]"])
def test_an_unrelated_file_is_refused(write, path, text):
    path.write_text(text)
    with pytest.raises(OSError, match=f"{path}.* not "):
        write(path)
    assert (names_in(path.parent), path.read_text()) == (["file"], text)


@pytest.mark.parametrize("name", list(WRITERS)[1:])
def test_no_database_is_written_over(name, path):
    save(path)
    with pytest.raises(OSError, match="exists and is not"):
        WRITERS[name](path)
    assert len(store.read(path)) == 3


def test_a_benchmark_is_refused_before_it_runs(path, monkeypatch):
    monkeypatch.setattr(benchmark_run, "run", None)
    with pytest.raises(OSError, match="No such file or directory"):
        WRITERS["bench --json"](path / "missing")


@each_library_writer
def test_a_users_files_with_names_like_ours_are_kept(write, path):
    theirs = [path.with_suffix(suffix) for suffix in (".lock", ".new", ".part")]
    for text in ("mine", ""):
        for each in theirs:
            each.write_text(text)
        write(path)
        assert [each.read_text() for each in theirs] == [text] * 3


@pytest.mark.parametrize("name", ["record", "export", "report"])
def test_a_pipe_is_written_to_and_stays_a_pipe(name, path):
    WRITERS[name](path)
    os.mkfifo(pipe := path.with_name("pipe"))
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        WRITERS[name](pipe)
        assert received.result() == path.read_bytes()
    assert pipe.is_fifo()


def test_a_database_cannot_be_a_pipe_but_an_export_can(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="not a regular file"):
        save(path)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(path.write_text, exports.dumps([some_row()]))
        assert store.read_any(path) == [some_row()]


def test_a_descriptors_name_appends_to_what_the_shell_opened(path, database):
    path.write_text("earlier output\n")
    with path.open("a") as log:
        result = CliRunner().invoke(main, ["db", "export", "-o", f"/dev/fd/{log.fileno()}"])
    assert path.read_text() == "earlier output\n" + exports.dumps(store.read(database))
    assert result.exit_code == 0


@pytest.fixture(params=["unnamed", "named"])
def _drafts(request, monkeypatch):
    if request.param == "named":  # As on NFS, where opening a folder to write fails.
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)


@each_writer
def test_a_write_that_runs_out_of_room_leaves_the_old_file(write, path):
    def fail():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))
        with pytest.raises(OSError, match=r"cannot be (written|changed)"):
            write(path)

    write(path)
    before = path.read_bytes()
    in_child(fail)
    assert (names_in(path.parent), path.read_bytes()) == (["file"], before)


@each_library_writer
@pytest.mark.usefixtures("_drafts")
def test_sigterm_during_a_write_leaves_the_old_file_and_no_litter(write, path):
    def terminated():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)
        write(path)

    write(path)
    before = path.stat()
    in_child(terminated, status=-signal.SIGTERM)
    assert names_in(path.parent) == ["file"]
    assert os.path.samestat(before, path.stat())


@pytest.mark.usefixtures("_drafts")
def test_the_next_writer_clears_up_after_one_that_was_killed(path):
    def killed():
        os.fsync = lambda file: signal.raise_signal(signal.SIGKILL)
        save(path)

    in_child(killed, status=-signal.SIGKILL)
    assert not path.exists()
    for each in path.parent.iterdir():
        os.utime(each, (0, 0))
    save(path)
    assert names_in(path.parent) == ["file"]


def test_a_programs_own_sigterm_handler_is_left_alone(path):
    def handled():
        seen = []
        signal.signal(signal.SIGTERM, lambda *args: seen.append(1))
        os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)
        save(path)
        assert seen

    in_child(handled)
    assert len(store.read(path)) == 3


def test_a_writer_says_which_lock_it_waits_for(path, monkeypatch):
    said = threading.Event()
    stderr = SimpleNamespace(
        write=lambda text: f"Waiting for {path}.lock" in text and said.set(), flush=lambda: None
    )
    monkeypatch.setattr(locks, "sys", SimpleNamespace(stderr=stderr))
    monkeypatch.setattr(locks, "_QUIET_SECONDS", 0)
    with ThreadPoolExecutor(1) as pool, Path(f"{path}.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        pool.submit(save, path)
        assert said.wait(100)
        assert not path.exists()
    assert len(store.read(path)) == 3


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_lock_admits_one_at_a_time(has_flock, tmp_path, monkeypatch):
    def unsupported(file, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def count(_):
        with locks.writing(counter):
            files.replace(counter, b"%d" % (int(counter.read_bytes()) + 1), 0o644)

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    (counter := tmp_path / "counter").write_text("0")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(count, range(200)))
    assert (names_in(tmp_path), counter.read_text()) == (["counter"], "200")


@needs_root
@each_library_writer
@pytest.mark.parametrize("umask", [0o002, 0o022, 0o027])
def test_two_users_take_turns_in_a_setgid_folder(write, umask, shared_folder):
    path = shared_folder / "file"
    in_child(lambda: Path(f"{path}.lock").touch(), user=ALICE, umask=umask)
    for user in (ALICE, BOB, ALICE):
        in_child(write, path, user=user, umask=0o077 if path.exists() else umask)
        assert owner_group_mode(path)[1:] == (STAFF, 0o666 & ~umask)


@needs_root
def test_a_dead_users_lock_does_not_keep_another_out(shared_folder):
    def die_holding():
        with locks.writing(shared_folder / "file"):
            os._exit(0)

    in_child(die_holding, user=ALICE, umask=0o077)
    in_child(save, shared_folder / "file", user=BOB)
    assert names_in(shared_folder) == ["file"]


@needs_root
@each_writer
def test_root_keeps_a_users_owner_group_and_mode(write, path):
    write(path)
    os.chown(path, ALICE, STAFF)
    path.chmod(0o600)
    write(path)
    assert owner_group_mode(path) == (ALICE, STAFF, 0o600)


@needs_root
@each_library_writer
def test_a_read_only_file_is_refused(write, shared_folder):
    def refused():
        write(path := shared_folder / "file")
        path.chmod(0o444)
        with pytest.raises(OSError, match="read-only"):
            write(path)

    in_child(refused, user=ALICE)


@needs_root
def test_a_key_that_one_user_is_tuning_is_busy_for_another(shared_folder):
    def expect(is_busy):
        lease = leases.take(info)
        assert (lease == "busy") == is_busy
        is_busy or lease.release()

    leases, row = LocalLeases(shared_folder / "file"), some_row()
    info = SimpleNamespace(gpu=row.gpu, key=row.key, sources="")
    lease = leases.take(info)
    in_child(expect, True, user=BOB)
    lease.release()
    in_child(expect, False, user=BOB)
