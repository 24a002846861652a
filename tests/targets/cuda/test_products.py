"""The parts of fast products on a GPU, each in a schedule that is written by hand."""

import numpy as np
import pytest

import schedules
import targets
import te
from schedules import ScheduleError
from schedules.lower.gpu.fragments import tensor_core
from tests.helpers import assert_same, whole_numbers
from tests.targets.cuda.common import EMULATED, bind, fetch_together

HALF = "float16"


def halves(*shape):
    return whole_numbers(*shape).astype(HALF)


def staged_product(m, n, k, flips=(False, False), where=None, stages=3):
    """Two warps take 32 × 16 sums each, from swizzled copies of 32 terms."""
    A = te.placeholder((m, k)[:: -1 if flips[0] else 1], HALF, "A")
    B = te.placeholder((k, n)[:: -1 if flips[1] else 1], HALF, "B")
    r = te.reduce_axis((0, k), name="r")

    def element(i, j):
        term = (A[r, i] if flips[0] else A[i, r]) * (B[j, r] if flips[1] else B[r, j])
        return te.sum(term.astype("float32"), axis=r, where=where(i, j, r) if where else True)

    C = te.compute((m, n), element, name="C")
    s = schedules.create_schedule(C)
    copies = [s.cache_read(x, "shared", [C]) for x in (A, B)]
    bx, by, i, j = s[C].tile(*C.op.axis, 32, 32)
    warp, j = s[C].split(j, 16)
    rows, columns, i, j = s[C].tile(i, j, 16, 8)
    ko, ki = s[C].split(r, 32)
    steps, ki = s[C].split(ki, 16)
    s[C].reorder(warp, ko, steps, rows, columns, i, j, ki)
    bind(s[C], bx=bx, by=by, ty=warp)
    s[C].tensorize(i, tensor_core((HALF, HALF)))
    for copy in copies:
        s[copy].compute_at(s[C], ko)
        s[copy].storage_align(copy.op.axis[0], 64, 8, swizzle=True)
        s[copy].double_buffer(stages)
        fetch_together(s[copy], 32, 2, vector=8)
    return s, [A, B, C]


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_swizzled_operands_in_either_order_take_the_widest_ldmatrix(flips, gpu):
    s, args = staged_product(40, 56, 136, flips)
    a, b = halves(40, 136), halves(136, 56)
    kernel = targets.build(s, args, gpu)
    given = (x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True))
    assert_same(kernel(*given), a.astype("float32") @ b.astype("float32"))
    assert kernel.source().count("load_matrices<4") == 2 == kernel.source().count("load_matrices")
    assert kernel.launches[0].shared_bytes == 3 * 2 * 32 * 32 * 2
    assert "cp.async.wait_group 1;" in kernel.source("ptx")


def test_a_trace_keeps_stages_and_swizzles_and_runs_on_a_cpu_without_the_intrinsic():
    s, args = staged_product(32, 32, 256, stages=4)
    again = schedules.replay(args[2], s.to_json())
    text = str(schedules.lower(again, args, until="insert_barriers"))
    assert text == str(schedules.lower(s, args, until="insert_barriers"))
    assert "barrier(in_flight=2)" in text and "swizzle=True" in again.to_python()


@pytest.mark.parametrize(
    "where", [lambda i, j, r: r <= i, lambda i, j, r: te.all(r % 3 != 2, r > j + 9)]
)
def test_a_term_that_where_drops_on_tensor_cores_may_be_infinite(where, gpu):
    s, args = staged_product(40, 24, 56, where=where)
    a, b = halves(40, 56), halves(56, 24)
    a[3, 4], b[19, 5], b[20, 6], b[7, 20] = np.inf, np.nan, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        want = te.evaluate(args[2], {args[0]: a, args[1]: b})
    assert 0 < np.isnan(want).sum() < 80
    np.testing.assert_array_equal(targets.build(s, args, gpu)(a, b), want)


def two_products(threads=4):
    """The first one's sums stay in the lanes, as the left operand of the second."""
    A, B, W = (te.placeholder((32, 32), HALF, name) for name in "ABW")
    k, r = te.reduce_axis((0, 32), name="k"), te.reduce_axis((0, 32), name="r")
    S = te.compute((32, 32), lambda i, j: te.sum((A[i, k] * B[k, j]).astype("float32"), k), "S")
    T = te.compute((32, 32), lambda i, j: te.sum(te.max(S[i, r], 0).astype(HALF) * W[r, j], r), "T")
    s = schedules.create_schedule(T)
    sums, block = s.cache_write(T, "local"), s[T].fuse()
    for stage in (s[S], s[sums]):
        warp, tiles, i, j = stage.tile(*stage.op.axis, 16, 8)
        steps, term = stage.split(stage.op.reduce_axis[0], 16)
        stage.reorder(warp, steps, tiles, i, j, term)
        stage.unroll(steps)
        bind(stage, tz=warp)
        stage.tensorize(i, tensor_core((HALF, HALF)))
        stage.set_scope("local")
        stage.compute_at(s[T], block)
    rows, group = s[T].split(T.op.axis[0], 8)
    warp, _ = s[T].split(rows, 2)
    _, member = s[T].split(s[T].split(T.op.axis[1], 2)[0], threads)
    bind(s[T], tz=warp, ty=group, tx=member)
    return s, [A, B, W, T]


def test_sums_go_from_one_product_to_the_next_without_shared_memory(gpu):
    a, b, w = (np.random.default_rng(n).integers(-2, 3, (32, 32)).astype(HALF) for n in range(3))
    kernel = targets.build(*two_products(), gpu)
    assert_same(kernel(a, b, w), np.maximum(a @ b, 0) @ w)
    assert kernel.launches[0].shared_bytes == 0


def test_sums_in_lanes_need_quads_along_x():
    with pytest.raises(ScheduleError, match=r"takes 4 threads along threadIdx\.x .* are 8 and 8"):
        targets.build(*two_products(threads=8), EMULATED)


@pytest.mark.parametrize(("read", "shared_bytes"), [(lambda i: i, 0), (lambda i: 63 - i, 256)])
def test_a_local_stage_is_shared_if_threads_read_each_others_elements(read, shared_bytes, gpu):
    A = te.placeholder((64,), name="A")
    B = te.compute(A.shape, lambda i: A[read(i)] + 1, name="B")
    s = schedules.create_schedule(B)
    copy = s[s.cache_read(A, "local", [B])]
    copy.compute_at(s[B], s[B].fuse())
    for stage in (copy, s[B]):
        bind(stage, tx=stage.split(stage.op.axis[0], 32)[1])
    kernel, a = targets.build(s, [A, B], gpu), whole_numbers(64)
    assert_same(kernel(a), a[read(np.arange(64))] + 1)
    assert kernel.launches[0].shared_bytes == shared_bytes


def window():
    X, W = te.placeholder((21, 3), HALF, "X"), te.placeholder((4, 3), name="W")
    wide = te.compute(X.shape, lambda i, c: X[i, c].astype("float32"), name="wide")
    r, c = te.reduce_axis((1, 5), name="r"), te.reduce_axis((0, 3), name="c")
    Y = te.compute((9,), lambda i: te.sum(wide[2 * i + r, c] * W[r - 1, c], axis=[r, c]), "Y")
    s = schedules.create_schedule(Y)
    s[wide].compute_inline()
    return s, [X, W, Y], (*Y.op.axis, r, c)


def test_a_cache_by_axes_makes_a_window_a_matrix():
    s, (X, W, Y), (i, r, c) = window()
    copy = s.cache_read(X, "global", [Y], axes=[[i], [r, c]])
    assert (copy.shape, copy.dtype) == ((9, 12), HALF)
    x, w = halves(21, 3), whole_numbers(4, 3)
    scope = {"schedules": schedules, "Y": Y}
    exec(s.to_python(), scope)
    for schedule in (schedules.replay(Y, s.to_json()), scope["s"]):
        assert_same(targets.build(schedule, [X, W, Y])(x, w), te.evaluate(Y, {X: x, W: w}))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (lambda i, r, c: [[i], [c]], "0 of its reads of that need only the axes"),
        (lambda i, r, c: [[i, r], [r, c]], "with none twice"),
        (lambda i, r, c: [i, r, c], "for each dimension, axes= takes a list"),
    ],
)
def test_axes_that_do_not_describe_a_read_are_refused(axes, message):
    s, (X, _, Y), own = window()
    with pytest.raises(ScheduleError, match=message):
        s.cache_read(X, "shared", [Y], axes=axes(*own))
