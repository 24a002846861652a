"""The main job, from end to end, on whatever CPU this is. `make arm-check` runs it on Arm."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import te
import tuner
from tests.helpers import assert_same
from tests.tuner.common import assert_multiplies, matmul, recorded, tune_command
from tests.tuner.network.common import assert_agrees, normal, small_network
from tuner.search.cost_model import load_xgboost

THREADS = "llvm -threads=3"


def test_a_parallel_kernel_is_called_from_several_threads():
    kernel = tuner.build(matmul(150, 210, 130), THREADS)
    assert "parallel" in kernel.schedule
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda _: assert_multiplies(kernel, 150, 210, 130), range(6)))


def test_a_search_is_checked_learned_from_and_recorded(db, monkeypatch):
    # With one worker, the third batch is the first that XGBoost ranks.
    monkeypatch.setattr("targets.host.cpu_quota", lambda: 1)
    with mock.patch("xgboost.train", wraps=load_xgboost().train) as train:
        kernel = tuner.tune(matmul(), trials=12, seed=0)
    assert train.called
    assert_multiplies(kernel)
    assert [trial.status for trial in recorded(db)] == ["ok"] * 12
    assert tuner.build(matmul()).trace == kernel.trace


def test_the_command_tunes_and_shows(db):
    run = tune_command("run", "matmul", "m=24", "n=40", "k=32", "--trials", 2)
    assert run.returncode == 0, run.stderr
    assert [trial.status for trial in recorded(db)] == ["ok"] * 2
    shown = tune_command("show", "matmul", "--asm")
    assert re.search(r"fmla|fmadd\d+ps|mulps", shown.stdout), shown.stderr


def test_a_model_is_compiled_saved_and_loaded(tmp_path):
    onnx.save(model := small_network(batch=1), tmp_path / "model.onnx")
    inputs = {"x": normal(1, 8, 9, 12)}
    engine = tuner.compile_model(tmp_path / "model.onnx", THREADS)
    assert_agrees(engine, model, inputs)
    engine.save(tmp_path / "model.engine")
    assert_agrees(tuner.load_engine(tmp_path / "model.engine"), model, inputs)


@pytest.mark.parametrize(
    ("left", "right", "instructions"),
    [
        ("int8", "int8", {"asimddp": "sdot"}),
        ("uint8", "uint8", {"asimddp": "udot"}),
        ("uint8", "int8", {"asimddp": "[su]dot", "i8mm": "usdot", "avx512_vnni": "vpdpbusd"}),
    ],
)
def test_a_product_of_bytes_is_exact_and_uses_what_linux_says_the_cpu_has(
    left, right, instructions
):
    A, B = te.placeholder((37, 131), left), te.placeholder((131, 70), right)
    k = te.reduce_axis((0, 131))
    C = te.compute(
        (37, 70), lambda i, j: te.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), axis=k)
    )
    kernel = tuner.build([A, B, C], THREADS)
    random = np.random.default_rng(0)
    a, b = (random.integers(256, size=x.shape).astype(x.dtype) for x in (A, B))
    assert_same(kernel(a, b), a.astype("int32") @ b.astype("int32"))
    for flag in instructions.keys() & Path("/proc/cpuinfo").read_text().split():
        assert re.search(instructions[flag], kernel.source("asm"))
