"""The compile cache: what it finds, and that nothing about its files can cost more than time."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import targets
from targets import cache, host
from targets.llvm import jit
from tests.tuner.common import tune_here
from tests.users import as_user, own_folder


def counter():
    """A function whose result tells whether it was called again."""
    return itertools.count().__next__


def test_an_entry_is_found_by_its_kind_and_key_alone():
    count = counter()
    asked = [("code", "a"), ("code", "b"), ("defaults", "a"), ("code", "a"), ("code", "b")]
    assert [cache.remembered(*x, count) for x in asked] == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("word", ["off", "0", "False"])
def test_it_can_be_turned_off(word, monkeypatch, tmp_path):
    monkeypatch.setenv("TUNE_CACHE", word)
    monkeypatch.chdir(tmp_path)
    count = counter()
    assert [cache.remembered("code", "a", count) for _ in range(2)] == [0, 1]
    assert not list(tmp_path.iterdir()) and "off" in tune_here("cache")[1]


def test_it_is_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("TUNE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.keep("code", "a", 1)
    [file] = cache.files()
    assert file.path.parent == tmp_path / "tilewright/code"
    assert file.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-3] + b"\7" + x[-2:], bytes.upper]
)
def test_a_damaged_entry_is_made_again(damage):
    cache.keep("code", "a", "the first value")
    [file] = cache.files()
    file.path.write_bytes(damage(file.path.read_bytes()))
    count = counter()
    assert [cache.remembered("code", "a", count) for _ in range(2)] == [0, 0]


def test_an_entry_under_anothers_name_is_not_taken():
    cache.keep("code", "a", 1)
    cache.keep("code", "b", 2)
    first, second = cache.files()
    shutil.copy(first.path, second.path)
    assert None in (cache.recalled("code", "a"), cache.recalled("code", "b"))


def test_a_full_disk_or_a_file_in_the_way_costs_only_time(cache_folder, monkeypatch):
    (cache_folder / "defaults").touch()
    assert cache.remembered("defaults", "a", lambda: 5) == 5

    def fill(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert cache.remembered("code", "a", lambda: 5) == 5 and not cache.files()


def test_a_read_only_cache_is_read(monkeypatch):
    cache.recalled("code", "as root, which may read the source")
    with own_folder() as folder:
        monkeypatch.setenv("TUNE_CACHE", str(folder))
        as_user(lambda: cache.keep("code", "a", 1))
        (folder / "code").chmod(0o555)
        assert as_user(lambda: [cache.remembered("code", x, lambda: 2) for x in "ab"]) == [1, 2]
        assert len(cache.files()) == 1


def test_the_least_recently_used_go_when_it_is_full(monkeypatch):
    monkeypatch.setenv("TUNE_CACHE_SIZE", "100KB")
    for n in range(40):
        cache.keep("code", n, bytes(7000))
        for file in cache.files():  # as if time had passed
            os.utime(file.path, (0, file.last_used - 10))
        assert cache.recalled("code", 0) and sum(x.bytes for x in cache.files()) <= 100_000
    assert cache.recalled("code", 39) and not cache.recalled("code", 1)
    cache.keep("code", "too large", bytes(60_000))
    assert cache.recalled("code", 39) and not cache.recalled("code", "too large")


def test_a_size_that_is_none_is_named(monkeypatch):
    monkeypatch.setenv("TUNE_CACHE_SIZE", "lots")
    with pytest.raises(targets.TargetError, match=r"TUNE_CACHE_SIZE: expected bytes.*'lots'"):
        cache.keep("code", "a", 1)


def test_writers_at_once_give_only_whole_entries(monkeypatch):
    monkeypatch.setenv("TUNE_CACHE_SIZE", "1MB")

    def use(n):
        value = bytes([n % 12]) * 100_000
        return cache.remembered("code", n % 12, lambda: value) == value

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(use, range(300)))


def test_a_killed_writer_leaves_a_draft_that_is_removed_later(monkeypatch):
    def die(draft):
        draft.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    with warnings.catch_warnings(action="ignore"):  # of threads
        if not (child := os.fork()):
            cache.keep_file("engines", "a", 4, die)
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    [draft] = cache.files()
    assert cache.find_file("engines", "a") is None
    os.utime(draft.path, (0, time.time() - 4000))
    monkeypatch.setenv("TUNE_CACHE_SIZE", "100KB")
    cache.keep("code", "b", 1)
    assert [file.kind for file in cache.files()] == ["code"]


def test_the_command_shows_it_and_clears_nothing_else(cache_folder):
    cache.keep("code", "a", bytes(5000))
    (notes := cache_folder / "code/notes.txt").write_text("the user's own")
    status, text, _ = tune_here("cache")
    assert status == 0 and str(cache_folder) in text
    assert ["code", "1", "5.0", "kB"] in map(str.split, text.splitlines())
    assert "removed 1 entries" in tune_here("cache", "clear")[1]
    assert list(notes.parent.iterdir()) == [notes]


def test_object_code_is_kept_for_each_text_and_machine(monkeypatch):
    texts = [f"define i32 @f() {{ ret i32 {n} }}" for n in (1, 2)]
    machines = jit.host_machine(), jit.Machine("aarch64-unknown-linux-gnu", "cortex-a53")
    asked = list(itertools.product(texts, machines))
    codes = list(itertools.starmap(jit.object_code, asked))
    monkeypatch.setattr(jit, "_optimized", None)
    assert list(itertools.starmap(jit.object_code, asked)) == codes and len(set(codes)) == 4


def test_a_cubin_is_kept(monkeypatch):
    nvrtc = pytest.importorskip("targets.cuda.nvrtc")
    pytest.importorskip("cuda.bindings")
    source = 'extern "C" __global__ void kept(int* x) { *x = 7; }'
    outputs = [nvrtc.compile_source.__wrapped__(source, arch) for arch in ("sm_80", "sm_90")]
    monkeypatch.setattr(nvrtc, "_compiled", None)
    assert nvrtc.compile_source.__wrapped__(source, "sm_80") == outputs[0] != outputs[1]


def test_an_edit_of_the_source_is_seen_before_and_after_it_is_imported(tmp_path):
    root = Path(targets.__file__).parents[1]
    for package in host.PACKAGES:
        shutil.copytree(root / package, tmp_path / package)

    def found(value, edit=""):
        script = f"from targets import cache\n{edit}\n"
        script += f"print(cache.remembered('code', 'a', lambda: {value}))"
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-P", "-c", script]
        return int(subprocess.check_output(command, env=environment))

    edit = f"open({str(tmp_path / 'targets/llvm/pool.ll')!r}, 'a').write(';')"
    assert [found(1), found(2), found(3, edit), found(4)] == [1, 1, 3, 4]
