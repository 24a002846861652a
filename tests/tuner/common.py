"""Small workloads, and ways to look at what tuning left behind."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import te
from te.lang.profiles import Profile
from tuner.cli import main
from tuner.options import Options
from tuner.records.database import Database
from tuner.task import Task
from tuner.workload import Workload

TUNE = str(Path(sys.executable).with_name("tune"))


def matmul(m=24, n=40, k=32, dtype="float32", names="ABC"):
    a, b = te.placeholder((m, k), dtype, names[0]), te.placeholder((k, n), dtype, names[1])
    r = te.reduce_axis((0, k), name="r")
    return [a, b, te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name=names[2])]


def assert_multiplies(kernel, m=24, n=40, k=32):
    random = np.random.default_rng(1)
    a, b = random.standard_normal((m, k), "float32"), random.standard_normal((k, n), "float32")
    np.testing.assert_allclose(kernel(a, b), a.astype(float) @ b, atol=1e-4)


def task_of(args, device):
    return Task(Workload.of(args), Options().checked(args), device, Profile({}))


def recorded(path):
    with Database(path) as database:
        return [trial for task in database.records() for trial in database.trials(task)]


def tune_command(*words, **options):
    command = [TUNE, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def tune_here(*words):
    """Runs the command in this process, and gives its status, stdout and stderr."""
    with (
        mock.patch.object(sys, "argv", ["tune", *map(str, words)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as exit,
    ):
        main()
    return exit.value.code, out.getvalue(), err.getvalue()


def python(source, **options):
    command = [sys.executable, "-c", source]
    root = Path(__file__).parents[2]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=root, **options)
