"""Tuning for a GPU, from Python and from the command line."""

import itertools
import json
from dataclasses import replace

import pytest

import tuner
from targets.cuda import emulation, nvrtc
from targets.target import parse_target
from tests.tuner.common import assert_multiplies, matmul, recorded, tune_command
from tuner.measure.pool import LocalRunner, worker_count
from tuner.measure.process import WorkerProcess
from tuner.records.database import Database
from tuner.workload import Workload


@pytest.fixture
def trials(monkeypatch):
    """Every trial, whether or not it reaches a file."""
    seen, add = [], Database.add

    def watched(database, task, new, *others):
        seen.extend(new)
        return add(database, task, new, *others)

    monkeypatch.setattr(Database, "add", watched)
    return seen


def test_only_a_cards_times_are_recorded(gpu, trials, db):
    kernel = tuner.tune(matmul(), gpu, trials=5, seed=0)
    assert_multiplies(kernel)
    assert len({trial.trace for trial in trials if trial.status == "ok"}) >= 3
    if parse_target(gpu).is_emulated:
        assert "not recorded, since times under emulation" in kernel.origin and not recorded(db)
        assert kernel.trace == tuner.build(matmul(), gpu).trace
    else:
        assert tuner.build(matmul(), gpu, require_record=True).trace == kernel.trace
        assert tune_command("show", "C", "--cuda").stdout.strip() == kernel.source().strip()


def faulting(gpu):
    """The plain product, with a store far outside any buffer."""
    workload = Workload.of(matmul())
    compilation = gpu.compile(workload.replay(workload.boundary), workload.args)
    source = compilation.source.replace("C[", "C[(1ll << 44) + ")
    code = (
        emulation.compile_source(source, compilation.functions.values(), None)
        if gpu.is_emulated
        else nvrtc.compile_source(source, gpu.arch).cubin
    )
    return {"binary": replace(compilation.binary, code=code), "bound": compilation.bind({})}


def test_a_faulting_candidate_costs_one_worker_and_one_that_spills_is_not_run(
    gpu, trials, monkeypatch
):
    changes = {2: faulting(parse_target(gpu)), 3: {"spill_bytes": 1 << 20}}
    compile_all, numbers, start, started = (
        LocalRunner.compile,
        itertools.count(),
        WorkerProcess.__init__,
        [],
    )

    def compile_some_badly(runner, *arguments):
        pairs = zip(compile_all(runner, *arguments), numbers, strict=False)
        return [x._replace(**changes[n]) if n in changes else x for x, n in pairs]

    monkeypatch.setattr(LocalRunner, "compile", compile_some_badly)
    monkeypatch.setattr(WorkerProcess, "__init__", lambda x: started.append(start(x)))
    assert_multiplies(tuner.tune(matmul(), gpu, trials=6, seed=0))
    assert [trial.status for trial in trials] == ["ok", "ok", "crash", "error", "ok", "ok"]
    assert "spills 1048576 bytes" in trials[3].error
    assert len(started) == worker_count() + 1


def test_tune_run_reports_the_launches(gpu):
    result = tune_command("run", "softmax", "m=9", "n=70", "--target", gpu, "--trials", 3, "--json")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert summary["trials"] == 3 and summary["launches"][0]["threads"][0] > 1
    assert (summary["id"] is None) == parse_target(gpu).is_emulated
