from functools import partial

import ml_dtypes
import numpy as np
import pytest

from targets.llvm import halves
from tests.targets.elementwise import (
    HOST,
    IS_X86,
    LANE_COUNTS,
    RUNNABLE,
    TARGETS,
    apply,
    assert_identical,
    calls,
    random_floats,
)

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)

each_half = pytest.mark.parametrize("dtype", HALVES)
each_source = pytest.mark.parametrize("source", [np.float32, np.float64])
each_machine = pytest.mark.parametrize("machine", RUNNABLE)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(over="ignore", invalid="ignore"):
        yield


def is_native(machine):
    return machine == HOST and (not IS_X86 or "+f16c" in HOST.features)


def narrowed(x, dtype, machine, lanes=8):
    emit = partial(halves.narrow, dtype=dtype, native=is_native(machine))
    return apply(emit, x, machine, lanes, HALVES[dtype])


def around_every_tie(dtype, source):
    """Each 16-bit float, each point half way to the next, and the closest neighbours of both."""
    exact = EVERY_PATTERN.view(HALVES[dtype]).astype(np.float64)
    finite = np.unique(np.abs(exact[np.isfinite(exact)]))
    steps = np.diff(finite)
    ties = finite + np.append(steps, steps[-1]) / 2
    points = np.concatenate([exact, ties, -ties]).astype(source)
    return np.concatenate([points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)])


@each_half
@each_machine
@pytest.mark.parametrize("lanes", LANE_COUNTS)
def test_every_pattern_widens_exactly(dtype, machine, lanes):
    emit = partial(halves.widen, dtype=dtype, native=is_native(machine))
    widened = apply(emit, EVERY_PATTERN, machine, lanes, np.float32)
    assert_identical(widened, EVERY_PATTERN.view(HALVES[dtype]).astype(np.float32))


@each_half
@each_source
@each_machine
@pytest.mark.parametrize("lanes", [1, 7, 8])
def test_narrowing_matches_numpy(dtype, source, machine, lanes):
    x = np.concatenate([around_every_tie(dtype, source), random_floats(source, 100_000)])
    assert_identical(narrowed(x, dtype, machine, lanes), x.astype(HALVES[dtype]))


@each_machine
@pytest.mark.parametrize(
    ("dtype", "x", "expected"),
    [
        ("float16", 65519.999999, 65504),
        ("float16", 65520, np.inf),
        ("float16", 1 + 2**-11 + 2**-50, 1 + 2**-10),
        ("float16", 2**-25, 0),
        ("float16", 2**-25 + 2**-70, 2**-24),
        ("bfloat16", 1.01171875, 1.015625),
        ("bfloat16", 1 + 2**-8 + 2**-50, 1 + 2**-7),
        ("bfloat16", 2**-134 + 2**-180, 2**-133),
    ],
)
def test_a_double_is_rounded_once(machine, dtype, x, expected):
    assert float(narrowed(np.array([x], np.float64), dtype, machine)[0]) == expected


@each_half
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lanes", [1, 3, 16])
def test_conversions_call_no_runtime_function(dtype, target, lanes):
    def round_trip(x):
        native = target != "sse2"
        wide = halves.widen(halves.narrow(x, dtype, native), dtype, native)
        return wide.convert("fpext", "double")

    assert not calls(round_trip, np.float64, TARGETS[target], lanes)
