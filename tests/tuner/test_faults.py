"""Tuning among wrong, crashing, hanging and lucky candidates, and when it is itself cut short."""

import itertools
import math
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

import schedules
import te
import tuner
from targets.llvm import jit
from targets.target import parse_target
from tests.tuner.common import TUNE, assert_multiplies, matmul, python, recorded, tune_command
from tuner.measure.payload import Packer
from tuner.measure.pool import LocalRunner, OutOfTime, Workers
from tuner.records.schema import Entry
from tuner.workload import Workload

SMALL = ["run", "matmul", "m=32", "n=32", "k=32"]


def kernel_of(body):
    source = f"define i32 @tilewright_kernel(ptr %buffers, ptr %sizes, ptr %w) {{\n{body}\n}}"
    return jit.object_code(source, jit.host_machine())


def imitation(rows, depth):
    """Code for the small product that covers only some of its rows, or of its terms."""
    a, b, _ = matmul()
    r = te.reduce_axis((0, depth))
    c = te.compute((rows, 40), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r))
    return parse_target("llvm").compile(schedules.create_schedule(c), [a, b, c]).binary.code


CRASH = "store volatile i32 0, ptr inttoptr (i64 8 to ptr)\nret i32 0"
HANG = "br label %again\nagain:\nload volatile i8, ptr %buffers\nbr label %again"


@pytest.fixture(autouse=True)
def leaves_no_process():
    before = set(psutil.Process().children())  # such as multiprocessing's resource tracker
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def sabotage(monkeypatch):
    """Swaps the code of the n-th candidate to be compiled, the default being the 0th."""

    def install(code_for):
        compile_all, numbers = LocalRunner.compile, itertools.count()

        def compile_some_badly(runner, *arguments):
            return [
                x._replace(binary=replace(x.binary, code=code)) if (code := code_for(n)) else x
                for x, n in zip(compile_all(runner, *arguments), numbers, strict=False)
            ]

        monkeypatch.setattr(LocalRunner, "compile", compile_some_badly)

    return install


def test_bad_candidates_are_recorded_with_their_cause_and_never_chosen(sabotage, db):
    bad = {2: imitation(24, 31), 4: imitation(12, 32), 5: kernel_of(CRASH), 7: kernel_of(HANG)}
    sabotage(bad.get)
    kernel = tuner.tune(matmul(), trials=10)
    assert_multiplies(kernel)
    trials = recorded(db)
    failed = {n: trial.status for n, trial in enumerate(trials) if trial.status != "ok"}
    assert failed == {2: "wrong", 4: "wrong", 5: "crash", 7: "timeout"} and len(trials) == 10
    assert "expected" in trials[2].error and "SIGSEGV" in trials[5].error
    assert kernel.trace not in {trials[n].trace for n in bad}


def test_if_every_other_candidate_fails_the_search_stops_early_and_says_why(sabotage, db):
    wrong = imitation(24, 31)
    sabotage(lambda n: n and wrong)
    with pytest.warns(tuner.TuningWarning, match=r"default.*in a row failed: C\[.*expected"):
        assert_multiplies(tuner.tune(matmul(), trials=500))
    assert len(recorded(db)) < 20


def test_if_the_default_fails_there_is_no_kernel(sabotage):
    sabotage(lambda n: kernel_of(CRASH))
    with pytest.raises(tuner.TuningError, match=r"default schedule failed.*SIGSEGV"):
        tuner.tune(matmul(), trials=500)


def test_lucky_times_of_slow_candidates_do_not_displace_the_default(sabotage, monkeypatch, db):
    a, b, c = args = matmul(128, 128, 128)
    s = schedules.create_schedule(c)
    slow = parse_target("llvm").compile(s, [a, b, c]).binary.code  # scalar, on one thread
    sabotage(lambda n: n and slow)
    measure = LocalRunner.measure
    monkeypatch.setattr(LocalRunner, "measure", lambda *arguments: measure(*arguments) / 1e6)
    kernel = tuner.tune(args, trials=4)
    default, *others = recorded(db)
    assert all(trial.seconds < default.seconds for trial in others)
    assert kernel.trace == default.trace == tuner.build(args).trace


def wait_until(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_a_rerun_adds_only_new_trials(db):
    before = recorded(db)
    assert before and tune_command(*SMALL, "--trials", 3).returncode == 0
    after = recorded(db)
    assert [x.seconds for x in after[: len(before)]] == [x.seconds for x in before]
    assert len({trial.trace for trial in after}) == len(before) + 3


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_keeps_its_trials_and_leaves_no_worker(stop, status, db):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [TUNE, *SMALL, "--seconds", "300"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as run:
        wait_until(lambda: len(recorded(db)) >= 3)
        workers = psutil.Process(run.pid).children()
        run.send_signal(stop)
        assert "Traceback" not in run.communicate()[1] and run.returncode == status
    assert workers
    wait_until(lambda: all(map(is_gone, workers)))
    assert_a_rerun_adds_only_new_trials(db)


def test_a_worker_that_is_stuck_in_a_kernel_dies_with_the_tuner():
    script = """
import os
from dataclasses import replace
from tests.tuner.test_faults import HANG, kernel_of, matmul
from tuner.measure.pool import LocalRunner
from tuner.records.schema import Entry
from tuner.workload import Workload
workload = Workload.of(matmul())
from tuner.measure.payload import Packer
runner = LocalRunner(Packer(workload, "llvm").pack(), None, float("inf")).__enter__()
[good] = runner.compile([Entry("", workload.boundary)])
runner.calibrate(good)
runner.set_baseline(good)
timer = runner._timer()
timer.send("measure", good._replace(binary=replace(good.binary, code=kernel_of(HANG))), 1)
timer.connection.poll(0.5)
print(timer._process.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    pid = int(python(script).stdout)
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


def test_a_full_disk_ends_the_run_and_keeps_its_trials(db):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    result = tune_command(*SMALL, "--trials", 500, preexec_fn=small_disk)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert f"cannot use the database {db}" in result.stderr
    assert_a_rerun_adds_only_new_trials(db)


def test_four_processes_tune_into_one_new_database(db):
    commands = [
        [TUNE, "run", "matmul", f"m={m}", "n=16", "k=16", "--trials", "3"] for m in range(4, 8)
    ]
    runs = [
        subprocess.Popen(x, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for x in commands
    ]
    assert [run.wait() for run in runs] == [0] * 4
    assert len(recorded(db)) == 12


SCRIPT = """
import te, tuner
print("the script runs")
A = te.placeholder((64,))
print(tuner.tune([A, te.compute((64,), lambda i: A[i] * 2)], trials=2)([1] * 64).sum())
"""


@pytest.mark.parametrize("how", ["script", "cell"])
def test_tuning_needs_no_main_guard_and_no_file(how, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py" if how == "script" else "-"]
    result = subprocess.run(command, input=SCRIPT, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "the script runs\n128.0\n", result.stderr


def test_the_users_own_tuner_py_and_targets_py_are_not_mistaken_for_ours(tmp_path, db):
    for name in ("targets", "te", "schedules", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "tuner.py").write_text(
        "import te\ndef double():\n    A = te.placeholder((64,))\n"
        "    return [A, te.compute((64,), lambda i: A[i] * 2)]"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = tune_command("run", "tuner.py:double", "--trials", 2, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert [trial.status for trial in recorded(db)] == ["ok", "ok"]


def test_a_batch_is_not_compiled_past_the_time_to_measure_it():
    workload = Workload.of(matmul())
    entries = [Entry("", workload.boundary)] * 20
    with LocalRunner(Packer(workload, "llvm").pack(), None, math.inf) as runner:
        assert len(runner.compile(entries, until=0)) == runner.size
        assert len(runner.compile(entries[:8])) == 8


def test_an_entry_is_asked_for_only_once_a_worker_is_free():
    workload, sent = Workload.of(matmul()), []
    with LocalRunner(Packer(workload, "llvm").pack(), None, math.inf) as runner:

        def entries():
            while True:
                sent.append(sum(x.calls > 0 for x in runner._workers.processes))
                yield Entry("", workload.boundary)

        runner.compile(entries(), until=0)
    assert sent == list(range(runner.size))


def test_workers_serve_one_run_after_another():
    with Workers() as workers:
        processes = list(workers.processes)
        for workload in (Workload.of(matmul()), Workload.of(matmul(5, 6, 7))):
            with LocalRunner(Packer(workload, "llvm").pack(), None, math.inf, workers) as runner:
                first, second = runner.compile([Entry("", workload.boundary)] * 2)
                runner.calibrate(first)
                assert runner.set_baseline(first) > 0 and runner.measure(second, 1) > 0
        assert workers.processes == processes and all(x.is_alive for x in processes)


def test_without_a_race_a_small_lead_does_not_displace_the_default(monkeypatch, db):
    def too_late(*_):
        raise OutOfTime

    monkeypatch.setattr(LocalRunner, "measure", lambda *_: 0.98)
    monkeypatch.setattr(LocalRunner, "remeasure", too_late)
    with pytest.warns(tuner.TuningWarning, match="the default schedule.*could not be timed again"):
        kernel = tuner.tune(matmul(), trials=2)
    assert kernel.trace == recorded(db)[0].trace == tuner.build(matmul()).trace


def test_a_worker_that_is_killed_while_idle_is_replaced(monkeypatch, db):
    measure = LocalRunner.measure

    def measure_and_kill_the_last_worker(runner, *arguments):
        ratio = measure(runner, *arguments)
        runner._workers.processes[-1]._process.kill()
        runner._workers.processes[-1]._process.wait()
        return ratio

    monkeypatch.setattr(LocalRunner, "measure", measure_and_kill_the_last_worker)
    assert_multiplies(tuner.tune(matmul(), trials=10))
    assert [trial.status for trial in recorded(db)] == ["ok"] * 10
