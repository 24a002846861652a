"""Slices are read where they are, and an update in place is made in place."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from schedules.lower.overwriting import can_overwrite
from targets.llvm import jit
from targets.llvm import kernel as cpu_kernel
from targets.target import parse_target
from tests.fuzz.arrangements import check_arrangements
from tests.fuzz.steps import random_schedule
from tests.helpers import assert_same, build, matmul, whole_numbers
from tuner.space import DerivedSpace

m, n = te.var("m"), te.var("n")


@pytest.fixture
def compilations(monkeypatch):
    """Counts from its `reset_mock`. No copy is too small to be worth one."""
    monkeypatch.setattr(cpu_kernel, "_SMALL_COPY_BYTES", 0)
    monkeypatch.setattr(jit, "object_code", counter := mock.Mock(wraps=jit.object_code))
    return counter


def peak_bytes(function, *arguments):
    """The most that a second call allocates. The first may compile."""
    function(*arguments)
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def is_copied(kernel, position, *arrays):
    return not np.shares_memory(kernel._prepare(arrays)[1][position], arrays[position])


def row_sums(*shape):
    X, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[-1]))
    return X, te.compute(shape[:-1], lambda *i: te.sum(X(*i, k), axis=k), name="Y")


def descent(*shape):
    X, G = te.placeholder(shape, name="X"), te.placeholder(shape, name="G")
    return X, G, te.compute(shape, lambda *i: X(*i) - 0.5 * G(*i), name="Y")


VIEWS = {
    "rows": lambda x: x[:, 3:67, :256],
    "steps": lambda x: x[:, ::2, 7:263],
    "reversed": lambda x: x[::-1, 63::-1, :256],
    "broadcast": lambda x: np.broadcast_to(x[0, 0, :256], (4, 64, 256)),
    "swapped": lambda x: x.reshape(128, 4, 300).transpose(1, 0, 2)[:, :64, :256],
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x[:, 0], 256, 1)[:, :45],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_with_a_contiguous_last_axis_is_not_copied(kind):
    X, Y = row_sums(4, n, 256)
    kernel, view = build([X], Y), VIEWS[kind](whole_numbers(4, 128, 300))
    assert_same(kernel(view), view.sum(-1))
    assert peak_bytes(kernel, view) < view.nbytes / 8


def test_torch_slices_and_updates_are_not_copied():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    X, G, Y = descent(256, 256)
    kernel, x, g = build([X, G], Y), torch.ones(256, 256), torch.ones(256, 300)[:, 4:260]
    assert kernel(x, g, x) is x
    assert peak_bytes(kernel, x, g, x) < 32 << 10
    assert torch.equal(x, torch.full_like(x, -0.5))


def test_a_growing_cache_is_compiled_for_once(compilations):
    X, Y = row_sums(3, n, 8)
    kernel, cache = build([X], Y), whole_numbers(3, 40, 8)
    compilations.reset_mock()
    for length in range(41):
        assert_same(kernel(cache[:, :length]), cache[:, :length].sum(-1))
    assert compilations.call_count == 1


def test_a_stride_that_varies_is_passed_at_run_time(compilations):
    X, Y = row_sums(5, 8)
    kernel = build([X], Y)
    compilations.reset_mock()
    for width in [*range(9, 30), 9]:
        x = whole_numbers(5, width)[:, :8]
        for view in (x, x[::-1], np.broadcast_to(x[1], x.shape)):
            assert_same(kernel(view), view.sum(-1))
            assert not is_copied(kernel, 0, view)
    assert compilations.call_count == 2


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("lanes", [4, 16, 48])
@pytest.mark.parametrize("shape", [(9, 20), (7, 2, 9), (5, 3, 2), (3, 50)], ids=str)
def test_vectors_of_fused_axes_cross_the_rows_of_a_view(compilations, shape, lanes, is_symbolic):
    X = te.placeholder([te.var() for _ in shape] if is_symbolic else shape)
    Y = te.compute(X.shape, lambda *i: X(*i) + 1)
    s = schedules.create_schedule(Y)
    s[Y].vectorize(s[Y].split(s[Y].fuse(*Y.op.axis), lanes)[1])
    kernel, arrays = targets.build(s, [X, Y]), [whole_numbers(*shape), np.zeros(shape, "float32")]
    features = [check_arrangements(kernel, arrays, random.Random(seed), 0) for seed in range(3)]
    assert "view" in set().union(*features)


def test_a_small_copy_is_made_until_the_kernel_is_in_a_loop(monkeypatch):
    X, Y = row_sums(5, 8)
    kernel, view = build([X], Y), whole_numbers(5, 9)[:, 1:]
    monkeypatch.setattr(cpu_kernel, "_SMALL_COPIES", 2)
    assert [is_copied(kernel, 0, view) for _ in range(4)] == [True, True, False, False]


def test_code_for_a_view_is_of_the_schedule_as_it_was_built(compilations):
    X, Y = row_sums(4, 4)
    s = schedules.create_schedule(Y)
    kernel, view = targets.build(s, [X, Y]), whole_numbers(4, 9)[:, :4]
    s[X].transform_layout(lambda i, j: [j, i])
    assert_same(kernel(view), view.sum(-1))


def test_code_for_a_view_shares_the_work_on_constants(compilations):
    w, X = whole_numbers(4, 4), te.placeholder((4, 4))
    W = te.constant(w)
    T = te.compute((4, 4), lambda i, j: W[j, i] * 2)
    kernel = build([X], te.compute((4, 4), lambda i, j: X[i, j] + T[i, j]))
    view = whole_numbers(4, 9)[:, :4]
    assert_same(kernel(view), view + 2 * w.T)


def test_a_failed_read_of_a_view_raises(compilations):
    X, I = te.placeholder((4, 4), name="X"), te.placeholder((), "int64")
    kernel, view = (
        build([X, I], te.compute((4,), lambda j: X[I[()], j])),
        whole_numbers(4, 9)[:, :4],
    )
    assert_same(kernel(view, 3), view[3])
    with pytest.raises(te.OutOfBoundsError, match="'X'"):
        kernel(view, 4)


def test_an_extern_gets_a_dense_copy(compilations):
    X = te.placeholder((4, 4))
    kernel = build([X], te.extern(X.shape, [X], lambda ins, outs: ins[0].T))
    view = whole_numbers(4, 9)[:, :4]
    assert_same(kernel(view), view.T)
    assert_same(kernel(x := view.copy(), x), view.T)


def test_a_plan_for_views_refuses_one_that_overlaps_the_output(compilations):
    X = te.placeholder((4, 4))
    kernel = build([X], te.compute((4, 4), lambda i, j: X[i, j] + 1))
    for start in range(41):
        memory = np.arange(56, dtype="float32")
        view = memory[16:40].reshape(4, 6)[::-1, :4]
        expected = view + 1
        assert_same(kernel(view, memory[start : start + 16].reshape(4, 4)), expected)


def test_a_plan_for_an_update_refuses_any_other_arrays(compilations):
    X, G, Y = descent(8)
    kernel = build([X, G], Y)
    for starts in np.ndindex(4, 4, 4):
        memory = np.arange(24, dtype="float32")
        x, g, y = (memory[start:][:8] for start in np.take([0, 1, 8, 16], starts))
        expected = x - 0.5 * g
        assert_same(kernel(x, g, y), expected)


def test_an_empty_array_overlaps_nothing():
    unread, (X, G, Y) = te.placeholder((0,)), descent(8)
    x, y = whole_numbers(8), np.empty(8, "float32")
    empty = np.ndarray(0, "float32", y, 8)
    assert_same(build([unread, X, G], Y)(empty, x, x, y), x / 2)


def test_each_profile_has_its_own_code_for_views(compilations):
    profiles = [{n: (1, 4, 8)}, {n: (9, 16, 32)}]
    kernel, cache = tuner.build(row_sums(3, n, 8), profiles=profiles), whole_numbers(3, 40, 8)
    for length in (3, 20, 5, 30):
        assert_same(kernel(cache[:, :length]), cache[:, :length].sum(-1))
        assert not is_copied(kernel, 0, cache[:, :length])


def test_an_engine_reads_views_where_they_are(tmp_path):
    x, w = te.placeholder((256, 128), name="x"), whole_numbers(128, 128)
    y = te.ops.matmul(te.ops.add(te.ops.matmul(x, w), x), w[:, :2])
    tuner.compile_model([x, y]).save(tmp_path / "engine")
    for engine in (tuner.compile_model([x, y]), tuner.load_engine(tmp_path / "engine")):
        for width in (130, 160):
            view = whole_numbers(256, width)[:, 2:130]
            assert_same(engine.run([view])[0], (view @ w + view) @ w[:, :2])
            assert peak_bytes(engine.run, [view]) < view.nbytes / 8


def test_an_engine_may_reshape_a_view(compilations):
    x, w = te.placeholder((6, 4, 8), name="x"), whole_numbers(32, 5)
    engine = tuner.compile_model([x, te.ops.matmul(te.ops.reshape(x, (6, 32)), w)])
    view = whole_numbers(6, 5, 9)[:, 1:, 1:]
    assert_same(engine.run([view])[0], view.reshape(6, 32) @ w)


def test_threads_may_meet_new_arrangements_at_once(compilations):
    X, G, Y = descent(m, n)
    kernel = build([X, G], Y, lanes=8)

    def work(seed):
        for rows, columns, gap in np.random.default_rng(seed).integers(1, 5, (60, 3)):
            x, g = whole_numbers(rows, columns), whole_numbers(rows, columns + gap)[:, gap:]
            expected = x - 0.5 * g
            assert_same(kernel(x, g, x), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_benchmark_makes_an_update_once():
    X, G, Y = descent(64)
    x, g = whole_numbers(64), np.ones(64, "float32")
    build([X, G], Y).benchmark(x, g, x, seconds=0)
    assert_same(x, whole_numbers(64) - 0.5)


def test_several_outputs_are_updated_in_place_if_nothing_reads_them_later(compilations):
    X, V, G = (te.placeholder((64,)) for _ in range(3))
    V2 = te.compute((64,), lambda i: V[i] / 2 + G[i])
    for velocity, is_safe in ((V2, True), (V, False)):
        X2 = te.compute((64,), lambda i, U=velocity: X[i] - U[i] - V2[i])
        kernel = build([X, V, G], X2, V2, lanes=8)
        x, v, g = whole_numbers(3, 64)
        expected = np.array(kernel(x, v, g))
        assert not is_copied(kernel, 0, x, v, g, x, v)
        assert is_copied(kernel, 1, x, v, g, x, v) != is_safe
        assert_same(np.array(kernel(x, v, g, x, v)), expected)


def residual():
    (A, B, C), X = matmul(50, 70, 30), te.placeholder((50, 70))
    return X, A, B, te.compute(X.shape, lambda i, j: X[i, j] + C[i, j])


SAFE = {
    "vector": lambda: descent(100_003),
    "matrix": lambda: descent(301, 203),
    "symbolic": lambda: descent(m, 3, n),
    "residual": residual,
}


@pytest.mark.parametrize("name", SAFE)
def test_every_schedule_of_the_tuners_updates_in_place(name):
    args, device = SAFE[name](), parse_target("llvm -mcpu=haswell -threads=4")
    plain = schedules.create_schedule(args[-1]).to_json()
    space = DerivedSpace([args[-1]], plain, device, {m.var: 100, n.var: 100})
    for point in space.sample(25, np.random.default_rng(0)):
        s = space.schedule(point)
        program = device.pipeline.lower(s, args, until="assemble")
        assert can_overwrite(program, 0, len(args) - 1), s.to_python()


def test_a_softmax_is_made_in_place_unless_tiles_of_a_row_each_read_all_of_it():
    X, k = te.placeholder((6, 8)), te.reduce_axis((0, 8))
    S = te.compute((6,), lambda i: te.sum(te.exp(X[i, k]), axis=k))
    Y = te.compute((6, 8), lambda i, j: te.exp(X[i, j]) / S[i])
    s = schedules.create_schedule(Y)
    tile, _ = s[Y].split(Y.op.axis[1], 4)
    verdicts = [can_overwrite(schedules.lower(s, [X, Y], until="assemble"), 0, 1)]
    for axis in (Y.op.axis[0], tile):
        s[S].compute_at(s[Y], axis)
        verdicts.append(can_overwrite(schedules.lower(s, [X, Y], until="assemble"), 0, 1))
    assert verdicts == [True, True, False]


READS = {
    "same": lambda T, i, j: T[i, j],
    "left": lambda T, i, j: T[i, te.max(j - 1, 0)],
    "below": lambda T, i, j: T[te.min(i + 1, 12), j],
    "transposed": lambda T, i, j: T[j, i],
    "mirrored": lambda T, i, j: T[i, 12 - j],
    "first of its row": lambda T, i, j: T[i, 0],
    "first of its pair": lambda T, i, j: T[i // 2 * 2, j],
}


@pytest.mark.parametrize("name", READS)
def test_no_schedule_of_an_update_in_place_changes_the_answer(name, compilations):
    X, in_place = te.placeholder((13, 13), name="X"), []
    T = te.compute(X.shape, lambda i, j: X[i, j] * 2, name="T")
    Y = te.compute(X.shape, lambda i, j: T[i, j] + 3 * READS[name](T, i, j), name="Y")
    start = np.arange(169, dtype="float32").reshape(13, 13)
    for seed in range(12):
        s = random_schedule(random.Random(f"{name}{seed}"), [X, Y])
        kernel = targets.build(s, [X, Y], "llvm -threads=2")
        source, target = kernel.parameters
        if source.shape == target.shape:
            x = source.pack(start).copy()
            in_place.append(not is_copied(kernel, 0, x, x))
            assert_same(target.unpack(kernel(x, x)), te.evaluate(Y, {X: start}), s.to_python())
    assert any(in_place)


def test_guards_show_that_a_split_of_a_split_writes_each_element_once():
    X, G, Y = descent(100)
    s = schedules.create_schedule(Y)
    s[Y].split(s[Y].split(Y.op.axis[0], 10)[1], 4)
    assert can_overwrite(schedules.lower(s, [X, G, Y], until="assemble"), 0, 2)


def test_weights_that_start_at_any_byte_of_a_file_are_read_in_place():
    A, B = te.placeholder((4, 256), name="A"), te.placeholder((256, 300), name="B")
    kernel = tuner.build([A, B, te.ops.matmul(A, B)])
    a, b = (np.indices(x.shape, "float32").sum(0) % 7 for x in (A, B))
    mapped = np.frombuffer(b"header" + b.tobytes(), "float32", offset=6).reshape(b.shape)
    assert not mapped.flags.aligned
    assert peak_bytes(kernel, a, mapped) < b.nbytes / 4
    assert_same(kernel(a, mapped), a @ b)
