"""The operating system: its limits on a process, and `fork` beside other threads."""

import gc
import math
import os
import subprocess
import sys

import pytest

from targets import host
from targets.target import parse_target
from tests.helpers import run_script
from tuner.measure.pool import worker_count

V2 = "30 20 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 20 0:27 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {top} /sys/fs/cgroup/cpu\\040acct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 20 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


def v1(quota):
    return {"cpu acct/cpu.cfs_quota_us": f"{quota}\n", "cpu acct/cpu.cfs_period_us": "50000\n"}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "cores"),
    [
        ("0::/", V2.format(top="/"), {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", V2.format(top="/"), {"cpu.max": "max 100000\n"}, math.inf),
        (
            "0::/pod/app:1/task",
            V2.format(top="/"),
            {"pod/cpu.max": "150000 100000\n", "pod/app:1/cpu.max": "400000 100000\n"},
            1.5,
        ),
        ("0::/other", V2.format(top="/mine"), {"cpu.max": "100000 100000\n"}, math.inf),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/", V1.format(top="/docker/a"), v1(25000), 0.5),
        ("2:cpu,cpuacct:/\n0::/", V1.format(top="/"), v1(-1), math.inf),
        (None, None, {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_cgroups_around(groups, mounts, files, cores, tmp_path):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    texts |= {"proc/self/cgroup": f"{groups}\n", "proc/self/mountinfo": mounts} if groups else {}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("quota", "threads"), [(0.1, 1), (2, 2), (2.5, 3), (math.inf, 5), (9, 5)])
def test_a_quota_limits_the_threads_and_the_workers(quota, threads, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(5)))
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    assert parse_target("llvm").threads == worker_count() == threads
    assert parse_target("llvm -threads=8").threads == 8


def arm_core(part):
    return f"processor\t: 0\nCPU implementer\t: 0x41\nCPU variant\t: 0x1\nCPU part\t: {part}\n\n"


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("model\t\t: 2\nmodel name\t: AMD EPYC\n\n" * 2, "AMD EPYC"),
        (arm_core("0xd0c") * 2, "Arm 0x41:0xd0c"),
        (arm_core("0xd0b") + arm_core("0xd05") * 2, "Arm 0x41:0xd05 0x41:0xd0b"),
        ("", None),
    ],
)
def test_a_cpu_without_a_name_is_known_by_its_kinds_of_core(text, model, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(text)
    assert host.cpu_model(tmp_path) == model


def test_a_machine_lock_has_one_holder_at_a_time():
    with host.try_machine_lock(name := f"test {os.getpid()}"):
        assert host.try_machine_lock(name) is None
    with host.try_machine_lock(name) as again:
        assert again


@pytest.mark.parametrize(("platform", "package"), [("darwin", "targets"), ("win32", "tuner")])
def test_another_system_is_refused_at_import_but_can_declare_and_schedule(platform, package):
    source = f"""
import os, sys, te, schedules
sys.platform = {platform!r}
del os.sched_getaffinity, os.fork, os.register_at_fork
import {package}"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert last.startswith("ImportError") and f"only on Linux, and this is {platform!r}" in last


FORKING = """
import os, signal, sys, threading, time, warnings
import numpy.testing, tuner
from tests.tuner.common import assert_multiplies, matmul
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def beside(work, module, name):
    "Forks while another thread, which does the same work, is held up in a call."
    real, inside = getattr(module, name), threading.Event()
    def slow(*arguments):
        if not inside.is_set():
            inside.set()
            time.sleep(0.2)
        return real(*arguments)
    setattr(module, name, slow)
    (thread := threading.Thread(target=work)).start()
    assert inside.wait(60)
    in_a_child(work)
    thread.join()

def build():
    assert_multiplies(tuner.build(matmul()))
"""


def test_the_child_of_a_fork_builds_whatever_another_thread_was_doing(monkeypatch):
    monkeypatch.setenv("TUNE_CACHE", "off")  # so that each build reaches LLVM
    script = """
from llvmlite.binding import ffi
from targets.llvm import runtime

beside(build, runtime, "_read")
beside(build, ffi.lib.LLVMPY_ParseAssembly, "_cfn")
beside(build, vars(te.Tensor)["shape"], "func")

def compile_model():
    try:
        tuner.compile_model(b"")
    except tuner.ModelError:
        pass

(thread := threading.Thread(target=compile_model)).start()
while "tuner.network.onnx" not in sys.modules:
    time.sleep(0.001)
in_a_child(compile_model)
print("done")
"""
    assert run_script(FORKING + script) == "done\n"


def test_the_collector_is_put_back_after_compiles_that_overlap_or_fail():
    before = gc.get_threshold()
    first, second = host.collecting_seldom(), host.collecting_seldom()
    first.__enter__()
    assert gc.get_threshold() > before
    with second:
        first.__exit__(None, None, None)
    assert gc.get_threshold() == before
    with pytest.raises(KeyError), host.collecting_seldom():
        raise KeyError
    assert gc.get_threshold() == before


def test_an_array_in_huge_pages_goes_without_its_neighbours():
    first, empty, second, third = host.in_huge_pages([5000, 0, 3 << 20, 1])
    assert [x.size for x in (first, empty, second, third)] == [5000, 0, 3 << 20, 1]
    assert not second.any()
    first[:], second[:], third[:] = 1, 2, 3
    block, view = second.base, third.reshape(1, 1)
    del second, third
    assert set(first) == {1} and view.item() == 3 and block.find(b"\2") == -1
