"""Short ways to build and run what a test has declared."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import schedules
import targets
import te


def build(inputs, *outputs, lanes=None, target="llvm"):
    """A kernel with the plain schedule, or with each output's last axis in vectors of `lanes`."""
    s = schedules.create_schedule(outputs)
    for op in dict.fromkeys(output.op for output in outputs) if lanes else ():
        s[op].vectorize(s[op].split(op.axis[-1], lanes)[1])
    return targets.build(s, [*inputs, *outputs], target)


def whole_numbers(*shape, dtype="float32"):
    """Small random values, whose sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def matmul(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="r")
    return A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")


def assert_same(actual, expected, what=""):
    """Equal in dtype, shape and value. NaN matches NaN."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if expected.dtype.name == "bfloat16":
        actual, expected = actual.astype("float32"), expected.astype("float32")
    np.testing.assert_array_equal(actual, expected, err_msg=what)


def run_script(source):
    """What a fresh interpreter prints. It must exit cleanly."""
    prelude = "import numpy as np, schedules, targets, te\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(source)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
