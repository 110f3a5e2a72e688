"""The disk cache: damage, its bound, and other users."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from processes import ALICE, BOB, in_child, names_in, needs_root

import tuned_kernels as kernels
from tuned_kernels.runtime.backends import cache
from tuned_kernels.runtime.backends.cuda import nvrtc
from tuned_kernels.runtime.backends.emulator import compiler
from tuned_kernels.runtime.sources import Kernel

DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:1000] + bytes(len(data) - 1100) + data[-100:],
}


@pytest.fixture
def folder(monkeypatch):
    """In a place that other users can reach."""
    with tempfile.TemporaryDirectory() as parent:
        Path(parent).chmod(0o755)
        monkeypatch.setenv("KERNELS_CACHE", f"{parent}/cache")
        monkeypatch.setattr(cache, "_bytes_until_eviction", 0)
        yield Path(parent, "cache")


@pytest.fixture
def kernel(tmp_path):
    (source := tmp_path / "idle.cu").write_text("template <int n> __global__ void idle(int) {}")
    return Kernel(source, "idle<1>")


def name(number):
    return f"kernel_{number:032x}.so"


def spoil(path, damage):
    """Makes a new file, as a library that is loaded must not change."""
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(data))


def test_a_damaged_library_is_rebuilt(folder, kernel):
    def load():
        assert compiler.scheduler_library().emulator_launch
        assert getattr(compiler.kernel_library(kernel), compiler.symbol(kernel))

    in_child(load)
    for damage, path in zip(["half", "zeroed"], folder.iterdir(), strict=True):
        spoil(path, DAMAGE[damage])
    in_child(load)
    assert list(map(cache.has, names_in(folder))) == [True, True]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_cubin_is_rebuilt(folder, kernel, damage):
    sound = nvrtc.load(kernel, "sm_80")
    assert sound == nvrtc.load(kernel, "sm_80") == nvrtc.compile_kernel(kernel, "sm_80")
    (path,) = folder.iterdir()
    spoil(path, damage)
    assert not cache.has(path.name)
    assert nvrtc.load(kernel, "sm_80") == sound
    assert cache.has(path.name)


@pytest.mark.parametrize(
    "put",
    [shutil.copy, os.symlink, lambda _, path: os.mkfifo(path), lambda _, path: path.touch()],
)
def test_something_else_under_a_kernels_name_is_replaced(folder, put):
    cache.store(b"one", name(1))
    put(folder / name(1), folder / name(3))
    assert cache.read(name(3)) is None
    cache.store(b"two\nlines", name(2), name(3))
    assert list(map(cache.read, map(name, (1, 2, 3)))) == [b"one", *[b"two\nlines"] * 2]


def test_the_files_used_longest_ago_are_evicted_and_nothing_else(folder, monkeypatch):
    monkeypatch.setenv("KERNELS_CACHE_MB", "1")
    for number in range(3):
        cache.store(bytes(300_000), name(number))
    (folder / "mine.so").write_bytes(bytes(2 << 20))
    for age, each in enumerate(reversed(names_in(folder))):
        os.utime(folder / each, (0, 1000 - age))
    assert cache.has(name(0))
    cache.store(bytes(300_000), name(3))
    assert names_in(folder) == [name(0), name(2), name(3), "mine.so"]


def test_a_library_with_many_names_counts_once(folder, monkeypatch):
    monkeypatch.setenv("KERNELS_CACHE_MB", "1")
    cache.store(bytes(300_000), *map(name, range(48)))
    os.utime(folder / name(0), (0, 0))
    cache.store(bytes(300_000), name(48))
    assert len(names_in(folder)) == 49


def test_a_bound_that_is_no_number_is_named(folder, monkeypatch):
    monkeypatch.setenv("KERNELS_CACHE_MB", "2G")
    with pytest.raises(kernels.SetupError, match=r"KERNELS_CACHE_MB .* not '2G'"):
        cache.store(b"", name(0))


def test_the_cache_may_be_removed_under_a_running_process(folder):
    cache.store(b"code", name(0))
    shutil.rmtree(folder)
    assert not cache.has(name(0))
    cache.store(b"code", name(0))
    assert cache.has(name(0))


@pytest.mark.parametrize("bit", [0o020, 0o002])
@pytest.mark.parametrize("part", ["", name(0)], ids=["folder", "file"])
def test_what_others_may_write_is_not_loaded(folder, part, bit):
    cache.store(b"theirs", name(0))
    (folder / part).chmod((folder / part).stat().st_mode | bit)
    assert cache.read(name(0)) is None
    in_child(cache.store, b"ours", name(0), umask=0)
    assert cache.read(name(0)) == b"ours"


@needs_root
@pytest.mark.parametrize("part", ["", name(0)], ids=["folder", "file"])
def test_what_another_user_owns_is_not_loaded(folder, part):
    cache.store(b"theirs", name(0))
    os.chown(folder / part, ALICE, ALICE)
    assert cache.read(name(0)) is None


def use_with_a_warning():
    assert cache.read(name(0)) is None
    with pytest.warns(UserWarning, match="compile cache .* cannot be written"):
        cache.store(b"ours", name(0))
    assert cache.read(name(0)) == b"ours"


@needs_root
def test_each_user_of_a_shared_folder_has_their_own_files(folder, monkeypatch):
    def use(data):
        assert cache.read(name(0)) is None
        cache.store(data, name(0))
        assert cache.read(name(0)) == data

    folder.mkdir()
    folder.chmod(0o1777)
    in_child(use, b"Alice's", user=ALICE)
    in_child(use, b"Bob's", user=BOB)
    assert names_in(folder) == [f"tuned-kernels-{ALICE}", f"tuned-kernels-{BOB}"]

    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    os.chown(folder / f"tuned-kernels-{BOB}", ALICE, ALICE)
    (folder / f"tuned-kernels-{BOB}").chmod(0o777)
    in_child(use_with_a_warning, user=BOB)


@needs_root
def test_roots_cache_is_read_by_all_and_an_unreadable_one_is_passed_over(folder, monkeypatch):
    def read():
        assert cache.read(name(0)) == b"installed"

    in_child(cache.store, b"installed", name(0))
    in_child(read, user=ALICE)
    folder.chmod(0)
    folder.parent.chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(folder.parent))
    in_child(use_with_a_warning, user=ALICE)
