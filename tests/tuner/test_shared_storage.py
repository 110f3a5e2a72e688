"""Workers that share one run through a real PostgreSQL server, which these tests start."""

import json
import os
import shutil
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote
from wsgiref.util import setup_testing_defaults

import optuna
import pytest
from stored import some_row
from tuning import QUICK_ON_TARGET, searchers, start_and_stall, write_target

from tuner.errors import UsageProblem
from tuner.search.shared_leases import SharedLeases
from tuner.search.storage_urls import hide_passwords
from tuning_db import store

pytestmark = pytest.mark.slow

PASSWORD = "correct-horse"


@pytest.fixture(scope="module")
def server():
    """It listens only on a socket in a private folder."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    initdb = shutil.which(
        "initdb", path=os.pathsep.join([os.environ["PATH"], *map(str, installed)])
    )
    if initdb is None:
        assert not os.environ.get("CI"), "CI must have PostgreSQL"
        pytest.skip("needs PostgreSQL's server programs")
    owner = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=owner, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(PASSWORD)
        if owner:
            shutil.chown(folder, owner)
        run("initdb", "-U", "tuner", "-A", "scram-sha-256", "--pwfile", "password", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-k {folder} -c listen_addresses= -c fsync=off")
        yield folder
        run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def storage(server):
    import psycopg

    name = f"run_{uuid.uuid4().hex}"
    login = {"host": server, "user": "tuner", "password": PASSWORD, "dbname": "postgres"}
    with psycopg.connect(**login, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"postgresql://tuner:{PASSWORD}@/{name}?host={server}"


def test_workers_share_a_run_and_each_ends_with_every_winner(python, tmp_path, storage):
    write_target(tmp_path, ["slow", "good"], sizes := [4**n for n in range(3, 9)])

    def work(name):
        return python(*QUICK_ON_TARGET, "--storage", storage, "--db", name).output

    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(work, ("a.db", "b.db")))
    assert [len(searchers(tmp_path, size)) for size in sizes] == [1] * 6
    assert len(store.read(tmp_path / "a.db")) == 6
    assert store.read(tmp_path / "a.db") == store.read(tmp_path / "b.db")
    assert PASSWORD not in "".join(outputs)
    assert PASSWORD.encode() not in (tmp_path / "a.db").read_bytes()

    studies = from_the_dashboard(storage, "/api/studies")["study_summaries"]
    assert len(studies) == 6
    trials = from_the_dashboard(storage, f"/api/studies/{studies[0]['study_id']}")["trials"]
    assert len(trials) == 2


def from_the_dashboard(storage, path):
    import optuna_dashboard

    url = storage.replace("postgresql:", "postgresql+psycopg:")
    request = {"PATH_INFO": path}
    setup_testing_defaults(request)
    application = optuna_dashboard.wsgi(optuna.storages.RDBStorage(url))
    return json.loads(b"".join(application(request, lambda *response: None)))


def test_a_dead_workers_key_is_taken_up_when_its_lease_ends(python, tmp_path, storage):
    write_target(tmp_path, ["slow", "good"], [100, 10_000])
    shared = (*QUICK_ON_TARGET, "--storage", storage, "--lease", "3")
    dying = start_and_stall(tmp_path, *shared, environment={**os.environ, "STALL_AT": "100"})
    try:
        # While it lives it renews its lease, however long the key takes.
        python(*shared, "--db", "other.db", "--budget", "20")
        assert not searchers(tmp_path, 100, "good")
    finally:
        dying.kill()
        dying.communicate()
    python(*shared, "--db", "other.db")
    assert len(store.read(tmp_path / "other.db")) == 2
    assert len(searchers(tmp_path, 10_000, "good")) == 1


def test_a_key_without_a_winner_is_tried_again(python, tmp_path, storage, database):
    write_target(tmp_path, ["good"], [100])
    python(*QUICK_ON_TARGET, "--storage", storage, status=1, BREAK="1")
    python(*QUICK_ON_TARGET, "--storage", storage)
    assert len(store.read(database)) == 1


def test_a_winner_of_other_sources_is_not_received(python, tmp_path, storage, database):
    for modes, file in ((["good"], "first.db"), (["slow"], "second.db"), (["good"], database)):
        write_target(tmp_path, modes, [100])
        output = python(*QUICK_ON_TARGET, "--storage", storage, "--db", file).stdout
    assert "1 received" in output
    assert store.read(tmp_path / "second.db")[0].config == {"mode": "slow"}
    assert store.read(database) == store.read(tmp_path / "first.db")


def test_a_refused_login_does_not_show_the_password(python, tmp_path, storage):
    write_target(tmp_path, ["slow"], [100])
    result = python(
        *QUICK_ON_TARGET, "--storage", storage.replace(PASSWORD, "wrong-horse"), status=2
    )
    assert "authentication failed" in result.stderr
    assert "horse" not in result.output


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:s3cret@db/run",
        "postgresql://me:s3cret%2F@db/run",
        "postgresql://me:x@s3cret@db/run",
        "postgresql://db/run?user=me&password=s3cret",
        "postgresql:/me:s3cret@db",
        "me:s3cret@db",
        "postgresql://me:x@y:s3cret@db/run",
        "postgresql://db/run?sslpassword=s3cret",
        "postgresql://db/run?Password=a b s3cret",
        "mysql://db/run?passwd=s3cret&user=me",
        "mssql+pyodbc://db/run?PWD=s3cret",
        "mssql+pyodbc:///?odbc_connect=DRIVER%3Dx%3BPWD%3Ds3cret%3BUID%3Dme",
        "mssql+pyodbc:///?odbc_connect=DRIVER=x;Pwd={a;b&s3cret};UID=me",
        "host=db password = 'a\\' ;& s3cret' user=me",
        "snowflake://db/run?access_token=s3cret",
        "libsql://s3cret0123456789abcdef@db/run",
    ],
)
def test_a_password_is_hidden_wherever_it_stands(url):
    for spelling in (url, unquote(url), repr(url)):
        assert "s3cret" not in hide_passwords(f"cannot use {spelling}", url)


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///missing/studies.db?PWD=s3cret",
        "sqlite:///missing/studies.db?unheard_of=s3cret",
        "nosuchdriver://me:s3cret@/run",
        "sqlite://me:s3cret/run",
        "DRIVER=x;PWD=s3cret",
    ],
)
@pytest.mark.filterwarnings("ignore:Query string argument")
def test_a_refused_url_shows_no_secret(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageProblem, match=f"--storage {url[:6]}") as refusal:
        SharedLeases(url, 30)
    assert "s3cret" not in str(refusal.value)


def test_neither_a_wrong_clock_nor_a_useless_winner_holds_a_key_for_ever(tmp_path):
    row = some_row()
    info = SimpleNamespace(gpu=row.gpu, key=row.key, sources="")
    with closing(SharedLeases(f"sqlite:///{tmp_path}/studies.db", 3000)) as leases:
        study = leases.take(info)._study
        study.set_user_attr("leased_until", 4e9)
        assert leases.take(info) == "busy"
        study.set_user_attr("lease_seconds", 0)
        leases.take(info)._study.set_user_attr("finished", {**row.flat(), "time_us": -1})
        assert leases.take(info).finish(row, optuna.create_study())
        assert (leases.take(info), leases.winners([info])) == ("done", [row])
