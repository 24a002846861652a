"""Blocks that share the updates of a scatter give what NumPy's `at` gives, with no race."""

import operator

import numpy as np
import pytest

import schedules
import targets
import te
from tests.targets.cuda.common import EMULATED, bind

xor = te.comm_reducer(lambda x, y: x ^ y, lambda dtype: te.const(0, dtype))
argmax = te.comm_reducer(
    lambda x, y: (te.if_then_else(y[1] > x[1], y[0], x[0]), te.max(x[1], y[1])),
    lambda a, b: (te.const(-1, a), te.min_value(b)),
)
REDUCERS = {te.sum: np.add, te.max: np.maximum, te.min: np.minimum, xor: np.bitwise_xor}
ROWS, UPDATES, WIDTH = 5, 70, 3


def scattered(reduce, dtype, each):
    """A block takes `each` updates, and so has a copy in shared memory if those are many."""
    B, V = te.placeholder((ROWS, WIDTH), dtype), te.placeholder((UPDATES, WIDTH), dtype)
    Places = te.placeholder((UPDATES,), "int32")
    H = te.scatter(B, V.shape, lambda k, j: ((Places[k], j), V[k, j]), reduce)
    s, (i, j) = schedules.create_schedule(H), H.op.axis
    ko, ki = s[H].split(H.op.reduce_axis[0], each)
    s[H].reorder(ko, ki, j, i)
    bind(s[H], bx=ko, ty=ki, tx=j)
    return s, [B, Places, V, H]


def data(dtype):
    random = np.random.default_rng(0)
    base, values = (random.integers(-99, 99, (n, WIDTH)).astype(dtype) for n in (ROWS, UPDATES))
    return base, random.integers(ROWS - 1, size=UPDATES, dtype="int32"), values


@pytest.mark.parametrize(
    ("reduce", "dtype", "each", "launches"),
    [
        (te.sum, "float32", 4, 3),
        (te.sum, "int64", 32, 2),
        (te.sum, "uint8", 4, 3),
        (te.max, "float64", 32, 2),
        (te.min, "float16", 4, 3),
        (xor, "int16", 32, 3),
        (None, "float16", 4, 4),
    ],
)
def test_every_kind_of_update_is_right(reduce, dtype, each, launches, gpu):
    s, args = scattered(reduce, dtype, each)
    base, places, values = data(dtype)
    if reduce in (te.max, te.min):
        values[7, 1] = np.nan
    kernel = targets.build(s, args, gpu + " -sanitize=thread" * (gpu == EMULATED))
    got = kernel(base, places, values)
    with np.errstate(invalid="ignore"):
        (REDUCERS[reduce].at if reduce else operator.setitem)(base, places, values)
    np.testing.assert_array_equal(got, base)
    assert ("__shared__" in kernel.source()) == (each == 32)
    compiled = targets.build(s, args, "cuda -arch=sm_75")
    assert sum(not x.runs_at_build for x in compiled.launches) == launches


@pytest.mark.parametrize("reduce", [te.sum, None])
def test_a_scatter_that_binds_nothing_has_a_thread_for_each_update(reduce, gpu):
    _, args = scattered(reduce, "float16", 4)
    kernel, arrays = targets.build(schedules.create_schedule(args[-1]), args, gpu), data("float16")
    assert max(x.threads[0] for x in kernel.launches) == UPDATES * WIDTH
    assert np.array_equal(
        kernel(*arrays), te.evaluate(args[-1], dict(zip(args, arrays, strict=False)))
    )


def test_subnormal_updates_are_not_flushed_to_zero(gpu):
    base, places, values = data("float32")
    base, values = 0 * base, values * np.float32(2.0**-140)
    got = targets.build(*scattered(te.sum, "float32", 4), gpu)(base, places, values)
    np.add.at(base, places, values)
    assert base.any() and np.array_equal(got, base)


def test_an_index_out_of_bounds_is_reported_and_not_written():
    base, places, values = data("int32")
    places[-1] = ROWS
    kernel = targets.build(*scattered(te.sum, "int32", 32), f"{EMULATED} -sanitize=address")
    with pytest.raises(te.OutOfBoundsError):
        kernel(base, places, values)
    places[-1] = 0
    *_, updating = kernel.count_accesses(base, places, values)
    # The three blocks merge what they have, which is nothing for the last row.
    assert 0 < updating.counts.atomics <= 3 * (ROWS - 1) * WIDTH


def test_blocks_cannot_share_several_results_nor_a_stage_with_others_inside():
    V, Places = te.placeholder((9,)), te.placeholder((9,), "int32")
    bases = te.placeholder((4,), "int64"), te.placeholder((4,))
    H, _ = te.scatter(bases, (9,), lambda k: ((Places[k],), (k, V[k])), argmax)
    with pytest.raises(schedules.ScheduleError, match="only the threads of one block can share"):
        bind(schedules.create_schedule(H)[H], bx=H.op.reduce_axis[0])
    s, args = scattered(te.sum, "float32", 4)
    s[s.cache_read(args[2], "local", [args[3]])].compute_at(
        s[args[3]], s[args[3]].leaf_iter_vars[0]
    )
    with pytest.raises(schedules.ScheduleError, match="atomic, and a stage is attached to it"):
        targets.build(s, args, EMULATED)
