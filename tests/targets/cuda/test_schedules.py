"""Schedules for a GPU that are written by hand."""

import math
import re

import numpy as np
import pytest

import schedules
import targets
import te
from schedules import ScheduleError
from schedules.lower.gpu.fragments import tensor_core
from te.lang import dtypes
from tests.helpers import assert_same, build, matmul, whole_numbers
from tests.targets.cuda.common import (
    EMULATED,
    bind,
    fetch_together,
    refilled_in_a_loop,
    reversed_through_shared,
    tiled_matmul,
)


@pytest.mark.parametrize("double_buffer", [0, 1, 3])
@pytest.mark.parametrize("shape", [(64, 128, 32), (100, 72, 20), (70, 130, 33)])
def test_a_tiled_product_is_right_at_any_shape(shape, double_buffer, gpu):
    s, args = tiled_matmul(*shape, double_buffer)
    a, b = (whole_numbers(*x.shape) for x in args[:2])
    assert_same(targets.build(s, args, gpu)(a, b), a @ b)


def test_a_schedule_for_a_gpu_runs_on_a_cpu_too_and_survives_its_trace():
    s, args = tiled_matmul(70, 130, 33, double_buffer=True)
    a, b = (whole_numbers(*x.shape) for x in args[:2])
    assert_same(targets.build(s, args, "llvm")(a, b), a @ b)
    again = schedules.replay(args[2], s.to_json())
    assert str(schedules.lower(again, args)) == str(schedules.lower(s, args))


def test_double_buffering_takes_twice_the_memory_and_half_the_barriers():
    single, double = (
        targets.build(*tiled_matmul(64, 64, 32, twice), "cuda -arch=sm_80") for twice in (0, 1)
    )
    assert [x.launches[0].shared_bytes for x in (single, double)] == [4096, 8192]
    assert [x.source().count("__syncthreads") for x in (single, double)] == [2, 1]
    assert "cp.async" in double.source("ptx")


def test_a_loop_that_refills_shared_memory_waits_for_its_readers(gpu):
    kernel, a = targets.build(*refilled_in_a_loop(), gpu), whole_numbers(5, 64)
    assert_same(kernel(a), a.sum(axis=0)[::-1])
    loop = kernel.source().partition("for (int r")[2]
    steps = re.findall(r"__syncthreads|fetch<4>|\+= A_shared", loop)
    assert [step[0] for step in steps] == ["_", "f", "_", "+"]


@pytest.mark.parametrize(("length", "padded"), [(48, 64), (64 + 48, 64 + 48)])
def test_all_64_threads_reach_the_barrier_although_48_have_work(length, padded, gpu):
    kernel, a = targets.build(*reversed_through_shared(length, padded), gpu), whole_numbers(length)
    assert_same(kernel(a), np.pad(a[::-1], (0, padded - length)))
    assert kernel.launches[0].threads == (64, 1, 1) and "\n  __syncthreads" in kernel.source()


def rows_on(index, rows):
    A = te.placeholder((rows, 2), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name="B")
    s = schedules.create_schedule(B)
    s[B].bind(B.op.axis[0], te.thread_axis(index))
    return s, [A, B]


@pytest.mark.parametrize(
    ("index", "limit"),
    [("blockIdx.y", 65535), ("blockIdx.z", 65535), ("threadIdx.x", 1024), ("threadIdx.z", 64)],
)
def test_an_index_may_reach_its_limit_but_one_more_is_refused_at_build(index, limit, gpu):
    a = whole_numbers(limit, 2)
    assert_same(targets.build(*rows_on(index, limit), gpu)(a), a + 1)
    message = f"'B': it has {limit + 1:,} iterations bound to {index}, .* is {limit:,}"
    with pytest.raises(ScheduleError, match=message):
        targets.build(*rows_on(index, limit + 1), gpu)


def test_a_symbolic_grid_is_checked_at_the_call_and_may_be_empty(gpu):
    kernel = targets.build(*rows_on("blockIdx.y", te.var("n")), gpu)
    for rows in (0, 3):
        assert_same(kernel(a := whole_numbers(rows, 2)), a + 1)
    with pytest.raises(te.ArgumentError, match=r"65,536 iterations bound to blockIdx.y.*65,535"):
        kernel(whole_numbers(65536, 2))


def whole_row_in_shared(length):
    A, r = te.placeholder((2, length), name="A"), te.reduce_axis((0, length), name="r")
    B = te.compute((2,), lambda i: te.sum(A[i, r], axis=r), name="B")
    s = schedules.create_schedule(B)
    S = s.cache_read(A, "shared", [B])
    bind(s[B], bx=B.op.axis[0])
    s[S].compute_at(s[B], B.op.axis[0])
    fetch_together(s[S], 32)
    return s, [A, B]


def test_shared_memory_beyond_48_kib_is_asked_for_and_beyond_the_limit_refused(gpu):
    a = whole_numbers(2, 15000)
    assert_same(targets.build(*whole_row_in_shared(15000), gpu)(a), a.sum(axis=1))
    with pytest.raises(ScheduleError, match="240,000 bytes of shared memory, and the limit"):
        targets.build(*whole_row_in_shared(60000), gpu)


def test_a_block_has_at_most_1024_threads():
    s, (A, B) = rows_on("threadIdx.x", 1024)
    bind(s[B], ty=B.op.axis[1])
    with pytest.raises(ScheduleError, match=r"2,048 threads in a block, .* is 1,024"):
        targets.build(s, [A, B], "cuda -arch=sm_90")


def test_virtual_threads_count_as_unrolled():
    A = te.placeholder((100_000,), name="A")
    B = te.compute(A.shape, lambda i: A[i] + 1, name="B")
    s = schedules.create_schedule(B)
    s[B].bind(B.op.axis[0], te.thread_axis("vthread"))
    with pytest.raises(ScheduleError, match=r"8,?192"):
        targets.build(s, [A, B], "cuda -arch=sm_90")


def test_the_limit_of_local_memory_is_for_all_of_a_threads_buffers():
    A, B, C = matmul(4, 4, 10000)
    s = schedules.create_schedule(C)
    for operand in (A, B):
        s[s.cache_read(operand, "local", [C])].compute_at(s[C], C.op.axis[1])
    with pytest.raises(ScheduleError, match="would have 80,000 bytes, and the limit is 65,536"):
        targets.build(s, [A, B, C], EMULATED)


def test_registers_and_spills_are_reported():
    A, B, C = matmul(512, 512, 64)
    s = schedules.create_schedule(C)
    ty, tx, i, j = s[C].tile(*C.op.axis, 16, 16)
    s[C].reorder(C.op.reduce_axis[0], i, j)
    s[C].vectorize(j)
    bind(s[C], ty=ty, tx=tx)
    [launch] = targets.build(s, [A, B, C], "cuda -arch=sm_90").launches
    _, _, threads, _, registers, spill_bytes = launch  # as programs of the first release do
    assert registers * math.prod(threads) <= 65536 and spill_bytes == launch.spill_bytes > 0


def test_each_launch_has_its_own_registers_though_some_call_functions():
    X = te.placeholder((64,), "float64")
    steps = [lambda x: 2 * x, te.sin, lambda x: x + 1, lambda x: te.power(x, x), te.cos]

    def registers(functions):
        Y = X
        for function in functions:
            Y = te.compute(X.shape, lambda i: function(Y[63 - i]))  # noqa: B023
        return [x.registers for x in build([X], Y, target="cuda -arch=sm_90").launches]

    assert registers(steps) == [registers([x])[0] for x in steps]


@pytest.mark.parametrize(
    ("across", "rows", "shuffles", "barriers"),
    [(32, 2, True, False), (8, 4, True, False), (96, 1, True, True), (7, 3, False, True)],
)
def test_threads_share_a_reduction(across, rows, shuffles, barriers, gpu):
    A, r = te.placeholder((7, 101), name="A"), te.reduce_axis((0, 101), name="r")
    B = te.compute((7,), lambda i: te.sum(A[i, r], axis=r) + 1, name="B")
    s = schedules.create_schedule(B)
    bx, ty = s[B].split(B.op.axis[0], rows)
    bind(s[B], bx=bx, ty=ty, tx=s[B].split(r, across)[1])
    kernel, a = targets.build(s, [A, B], gpu), whole_numbers(7, 101)
    assert_same(kernel(a), a.sum(axis=1) + 1)
    source = kernel.source()
    assert ("shuffle" in source, "__syncthreads" in source) == (shuffles, barriers)


def test_threads_share_a_reduction_of_pairs_as_tvms_tutorial_has_it(gpu):
    def merge(x, y):
        wins = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] < y[0]))
        return te.if_then_else(wins, x[0], y[0]), te.max(x[1], y[1])

    argmax = te.comm_reducer(merge, lambda *_: (2**62, -np.inf))
    A, r = te.placeholder((5, 70), "float64", name="A"), te.reduce_axis((0, 70), name="r")
    I, V = te.compute((5,), lambda i: argmax((r, A[i, r]), axis=r), name="B")
    s = schedules.create_schedule(I.op)
    partial, _ = s.rfactor(I, s[I].split(r, 16)[1])
    bx, ty = s[I].split(s[I].op.axis[0], 2)
    bind(s[I], bx=bx, ty=ty, tx=s[I].op.reduce_axis[0])
    s[partial].compute_at(s[I], s[I].op.reduce_axis[0])
    s[I].set_store_predicate(te.thread_axis("threadIdx.x").var.equal(0))
    a = whole_numbers(5, 70, dtype="float64")
    index, value = targets.build(s, [A, I, V], gpu)(a)
    assert_same(index, a.argmax(axis=1))
    assert_same(value, a.max(axis=1))


def test_a_bound_reduce_loop_of_one_iteration_merges_nothing(gpu):
    A, r = te.placeholder((9, 3), name="A"), te.reduce_axis((0, 3), name="r")
    B = te.compute((9,), lambda i: te.sum(A[i, r], axis=r), name="B")
    s = schedules.create_schedule(B)
    bind(s[B], tx=s[B].split(r, 32)[0])
    a = whole_numbers(9, 3)
    assert_same(targets.build(s, [A, B], gpu)(a), a.sum(axis=1))


def on_tensor_cores(m, n, k, dtype, transposed=False):
    A = te.placeholder((m, k), dtype, name="A")
    B = te.placeholder((n, k) if transposed else (k, n), dtype, name="B")
    r = te.reduce_axis((0, k), name="r")

    def element(i, j):
        right = B[j, r] if transposed else B[r, j]
        return te.sum(A[i, r].astype("float32") * right.astype("float32"), axis=r)

    C = te.compute((m, n), element, name="C")
    s = schedules.create_schedule(C)
    bx, ty, i, j = s[C].tile(*C.op.axis, 16, 8)
    ko, ki = s[C].split(r, 16)
    s[C].reorder(ko, i, j, ki)
    bind(s[C], bx=bx, ty=ty)
    s[C].tensorize(i, tensor_core((dtype, dtype), transposed))
    return s, [A, B, C]


@pytest.mark.parametrize("shape", [(32, 24, 48), (21, 13, 37)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tensor_cores_multiply_whole_and_ragged_tiles(dtype, transposed, shape, gpu):
    s, args = on_tensor_cores(*shape, dtype, transposed)
    a, b = (whole_numbers(*x.shape) for x in args[:2])
    kernel, narrow = targets.build(s, args, gpu), dtypes.to_numpy(dtype)
    assert_same(kernel(a.astype(narrow), b.astype(narrow)), a @ (b.T if transposed else b))
    assert "mma.sync.aligned.m16n8k16" in kernel.source("ptx")


@pytest.mark.parametrize("shape", [(64, 48, 32), (37, 21, 40)])
@pytest.mark.parametrize("transposed", [False, True])
def test_tiles_side_by_side_load_each_operand_from_shared_memory_once(transposed, shape, gpu):
    _, (A, B, C) = on_tensor_cores(*shape, "float16", transposed)
    s = schedules.create_schedule(C)
    windows = [s.cache_read(operand, "shared", [C]) for operand in (A, B)]
    bx, by, i, j = s[C].tile(*C.op.axis, 32, 24)
    rows, columns, i, j = s[C].tile(i, j, 16, 8)
    ko, ki = s[C].split(C.op.reduce_axis[0], 16)
    s[C].reorder(ko, rows, columns, i, j, ki)
    bind(s[C], bx=bx, by=by)
    s[C].tensorize(i, tensor_core(("float16", "float16"), transposed))
    for window in windows:
        s[window].compute_at(s[C], ko)
        s[window].storage_align(window.op.axis[0], 16, 8)
        fetch_together(s[window], 32)
    kernel, (a, b) = targets.build(s, [A, B, C], gpu), (whole_numbers(*x.shape) for x in (A, B))
    assert_same(kernel(a.astype("float16"), b.astype("float16")), a @ (b.T if transposed else b))
    if shape[0] % 32 == 0:
        ptx = kernel.source("ptx")
        assert ptx.count("ldmatrix") * (2 * 3) == ptx.count("mma.sync") * (2 + 3) > 0


def test_a_padded_read_is_16_bytes_wide_if_its_lanes_are_inside_together(gpu):
    A = te.placeholder((9, 4), name="A")
    B = te.compute((9, 4), lambda i, j: 1 + te.if_then_else(i > 0, A[i - 1, j], 0), name="B")
    s = schedules.create_schedule(B)
    bind(s[B], tx=B.op.axis[0])
    s[B].vectorize(B.op.axis[1])
    kernel, a = targets.build(s, [A, B], gpu), whole_numbers(9, 4)
    assert_same(kernel(a), 1 + np.pad(a[:-1], [(1, 0), (0, 0)]))
    assert all(".v4." in load for load in re.findall(r"ld\.global\S*", kernel.source("ptx")))


def test_tensor_cores_need_sm_80():
    with pytest.raises(targets.TargetError, match="'mma_float16' needs sm_80 or later, not sm_75"):
        targets.build(*on_tensor_cores(16, 8, 16, "float16"), "cuda -arch=sm_75")


def test_intermediates_stay_on_the_device_and_share_memory_once_they_are_dead(gpu):
    A = B = te.placeholder((100,), name="A")
    for _ in range(5):
        B = te.compute((100,), lambda i, B=B: B[99 - i] + 1)
    kernel, a = build([A], B, target=gpu), whole_numbers(100)
    assert_same(kernel(a), a[::-1] + 5)
    assert (len(kernel.launches), kernel.workspace_bytes) == (5, 800)


def test_what_follows_from_constants_is_computed_once(gpu):
    A, W = te.placeholder((9,), name="A"), te.constant(w := whole_numbers(9, 4), name="W")
    r = te.reduce_axis((0, 4))
    S = te.compute((9,), lambda i: te.sum(W[i, r], axis=r), name="S")
    kernel = build([A], te.compute((9,), lambda i: A[i] * S[i]), target=gpu)
    assert_same(kernel(a := whole_numbers(9)), a * w.sum(axis=1))
    assert kernel.workspace_bytes == 0


def test_a_scan_is_a_launch_for_each_step(gpu):
    X = te.placeholder((te.var("steps"), 70), name="X")
    state = te.placeholder(X.shape)
    first = te.compute((1, 70), lambda _, i: X[0, i])
    update = te.compute(X.shape, lambda t, i: state[t - 1, 69 - i] + X[t, i])
    kernel, x = build([X], te.scan(first, update, state), target=gpu), whole_numbers(3, 70)
    assert_same(kernel(x)[2], x[0] + x[1, ::-1] + x[2])


def test_an_index_out_of_range_raises_and_the_kernel_works_afterwards(gpu):
    A, I = te.placeholder((5,), name="A"), te.placeholder((3,), "int32", name="I")
    kernel = build([A, I], te.compute((3,), lambda i: A[I[i]], name="B"), target=gpu)
    a = whole_numbers(5)
    with pytest.raises(te.OutOfBoundsError, match=r"'B'.*'A'"):
        kernel(a, [0, 2**30, 1])
    assert_same(kernel(a, [4, 0, 1]), a[[4, 0, 1]])


def test_names_are_only_text(gpu):
    names = ["int", "threadIdx", "tw", "NULL", "*/ #error", "größe\n", "0", "status", "expf", ""]
    inputs = [te.placeholder((te.var("for"),), name=name) for name in names[:1]]
    inputs += [te.placeholder(inputs[0].shape, name=name or "_") for name in names[1:]]
    B = te.compute(inputs[0].shape, lambda main: te.exp(0 * sum(x[main] for x in inputs)), '"; }')
    kernel = build(inputs, B, target=gpu)
    assert_same(kernel(*[whole_numbers(3)] * len(names)), np.ones(3, "float32"))
    assert ".entry" in kernel.source("ptx")


def test_offsets_beyond_32_bits_are_computed_in_64():
    A = te.placeholder((2**20, 2**13), "int8", name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name="B")
    assert "(i64)" in build([A], B, target="cuda -arch=sm_90").source()
    assert "(i64)" not in targets.build(*rows_on("blockIdx.x", 9), "cuda -arch=sm_90").source()


def test_an_extern_is_refused():
    A = te.placeholder((3,), name="A")
    with pytest.raises(targets.TargetError, match="extern 'E' runs on the CPU"):
        build([A], te.extern((3,), [A], lambda i, o: i[0], name="E"), target=EMULATED)


REFUSED = [
    ("bind(c, bx=r)", "it is a reduction, which only the threads of one block can share"),
    ("bind(c, tx=i); bind(c, tx=j)", "'i' has threadIdx.x. Fuse the two first"),
    ("c.bind(i, 'threadIdx.x')", "is not from te.thread_axis"),
    ("c.unroll(i); bind(c, tx=i)", "cannot bind axis 'i'"),
    ("bind(c, tx=i, ty=r); c.reorder(r, i)", "inside 'r', a reduction that threads share"),
    ("p.compute_at(c, i); bind(p, bx=p.op.axis[1])", "computed inside 'C', within one block"),
    ("p.double_buffer(1)", "stages must be a whole number from 2 to 8, not 1"),
    ("p.storage_align(p.op.axis[1], 32, 4, swizzle=True)", "takes the last axis but one"),
]


@pytest.mark.parametrize(("steps", "message"), REFUSED)
def test_a_binding_that_would_change_the_answer_is_refused(steps, message):
    A, B, C = matmul(8, 8, 8)
    s = schedules.create_schedule(C)
    (i, j), [r], p = C.op.axis, C.op.reduce_axis, s[s.cache_read(A, "local", [C])]
    with pytest.raises(ScheduleError, match=message):
        exec(steps, {"bind": bind, "c": s[C], "p": p, "i": i, "j": j, "r": r})
        schedules.lower(s, [A, B, C])


def test_an_unknown_thread_axis_lists_the_known():
    with pytest.raises(te.DeclarationError, match=r"threadIdx\.w.*blockIdx\.x"):
        te.thread_axis("threadIdx.w")
