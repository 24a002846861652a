"""Extern stages and intrinsics: code that the compiler did not write."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from targets.target import parse_target
from tests.tuner.common import recorded

SOURCE = """
#include <stdint.h>
int64_t calls;
void reverse(const float *x, float *y, int64_t n) {
  for (int64_t i = 0; i < n; i++) y[i] = x[n - 1 - i];
}
void tile(const float *a, const float *b, float *c, int64_t lda, int64_t ldb, int64_t ldc) {
  __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED);
  for (int i = 0; i < 2; i++) for (int j = 0; j < 4; j++) for (int k = 0; k < 3; k++)
    c[i * ldc + j] += a[i * lda + k] * b[k * ldb + j];
}
"""
A = np.array([3, 1, 4, 1, 5, 9], "float32")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("c") / "functions.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=SOURCE.encode(), check=True
    )
    return ctypes.CDLL(str(path))


def around(function, n=6):
    """`function(2 * x) + 1`."""
    x = te.placeholder((n,), name="X")
    doubled = te.compute((n,), lambda i: 2 * x[i], name="doubled")
    called = te.extern((n,), [doubled], function, name="called")
    return x, te.compute((n,), lambda i: called[i] + 1, name="Y")


def built(*args):
    return targets.build(schedules.create_schedule(args[-1]), args)


def sort_in_place(ins, outs):
    outs[0][:] = np.sort(ins[0])


@pytest.mark.parametrize("function", [sort_in_place, lambda ins, outs: np.sort(ins[0])])
def test_a_python_extern_fills_or_returns_its_output_at_any_size(function):
    x, y = around(function, te.var("n"))
    kernel = built(x, y)
    for a in (A, A[:2], A[:0]):
        np.testing.assert_array_equal(kernel(a), np.sort(2 * a) + 1)
        np.testing.assert_array_equal(te.evaluate(y, {x: a}), np.sort(2 * a) + 1)


def test_a_c_extern_gets_addresses_and_sizes(library):
    x, y = around(library.reverse, te.var("n"))
    np.testing.assert_array_equal(built(x, y)(A), 2 * A[::-1] + 1)
    np.testing.assert_array_equal(te.evaluate(y, {x: A}), 2 * A[::-1] + 1)


def test_an_extern_of_constants_runs_at_every_call_and_may_have_several_outputs():
    calls = []

    def unique(ins, outs):
        calls.append(1)
        return np.sort(ins[0]), np.argsort(ins[0], stable=True)[:2]

    halves = te.compute((6,), lambda i: te.constant(A)[i] / 2)
    outputs = te.extern([(6,), (2,)], [halves], unique, dtype=["float32", "int64"])
    kernel = targets.build(schedules.create_schedule(outputs[0]), outputs)
    kernel()
    values, places = kernel()
    assert (list(values), list(places), len(calls)) == (sorted(A / 2), [1, 3], 2)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda ins, outs: 1 / 0, ZeroDivisionError, "division"),
        (lambda ins, outs: ins[0].sort(), ValueError, "read-only"),
        (lambda ins, outs: ins[0][:2], te.ArgumentError, r"shape \(2,\), expected \(6,\)"),
        (lambda ins, outs: ins[0].astype(float), te.ArgumentError, "float64, expected float32"),
        (lambda ins, outs: [ins[0], ins[0]], te.ArgumentError, "2 arrays for 1 outputs"),
    ],
)
def test_an_externs_exception_reaches_the_caller(function, error, message):
    with pytest.raises(error, match=message):
        built(*around(function))(A)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((2,), [], print), "needs dtype="),
        (([(2,), (2,)], [], print, "e", ["int8"]), "2 shapes but 1 dtypes"),
        (((2,), [], "sort", "e", "int8"), "needs a Python or ctypes function"),
        (((2,), [A], print), "takes tensors"),
    ],
)
def test_a_malformed_extern_is_refused(arguments, message):
    with pytest.raises(te.DeclarationError, match=message):
        te.extern(*arguments)


def test_an_externs_input_stays_whole():
    s = schedules.create_schedule(around(sort_in_place)[1])
    with pytest.raises(schedules.ScheduleError, match="'called' needs it whole and row-major"):
        s.stages[1].compute_inline()


def test_externs_reach_the_tuners_workers_but_not_its_database(library, db):
    secret = 12345.0
    for function, want in [
        (lambda ins, outs: ins[0] * secret, 2 * A * secret),
        (library.reverse, 2 * A[::-1]),
    ]:
        x, y = around(function, te.var("n"))
        np.testing.assert_array_equal(tuner.tune([x, y], trials=2, inputs={x: A})(A), want + 1)
    assert {trial.status for trial in recorded(db)} == {"ok"}
    assert b"functions.so" not in db.read_bytes()
    with pytest.raises(tuner.TuningError, match=r"cannot be sent.*shared library"):
        tuner.tune(around(ctypes.CFUNCTYPE(None)(lambda: None)), trials=2)


def product(m, n, k, combine=lambda a, b: a * b, dtype="float32"):
    a, b = te.placeholder((m, k), dtype, "A"), te.placeholder((k, n), dtype, "B")
    r = te.reduce_axis((0, k), name="r")
    return (
        a,
        b,
        te.compute((m, n), lambda i, j: te.sum(combine(a[i, r], b[r, j]), axis=r), name="C"),
    )


def tiled(c, intrinsic, sizes=(2, 4, 3)):
    s = schedules.create_schedule(c)
    io, jo, ii, ji = s[c].tile(*c.op.axis, *sizes[:2])
    ro, ri = s[c].split(c.op.reduce_axis[0], sizes[2])
    s[c].reorder(io, jo, ro, ii, ji, ri)
    s[c].parallel(io)
    s[c].tensorize(ii, intrinsic)
    return s


@pytest.fixture
def tile(library):
    return te.decl_tensor_intrin(product(2, 4, 3)[2].op, library.tile, name="tile")


@pytest.mark.parametrize("declared", [(9, 14, 7), (te.var("m"), te.var("n"), te.var("k"))])
def test_whole_tiles_call_the_intrinsic_and_edges_keep_their_loops(declared, tile, library):
    args = product(*declared, combine=lambda a, b: b * a)
    s = schedules.replay(args[2], tiled(args[2], tile).to_json())
    scope = {"te": te, "schedules": schedules, "C": args[2]}
    exec(s.to_python(), scope)
    assert scope["s"].to_json() == s.to_json()
    a, b = (
        np.random.default_rng(0).integers(9, size=x).astype("float32") for x in [(9, 7), (7, 14)]
    )
    calls = ctypes.c_int64.in_dll(library, "calls")
    calls.value = 0
    np.testing.assert_array_equal(targets.build(s, args)(a, b), a @ b)
    assert calls.value == (9 // 2) * (14 // 4) * (7 // 3)


def test_a_tensorized_schedule_can_be_tuned_further(tile, db):
    args = product(16, 24, 12)
    tuner.tune(args, trials=3, fixed=tiled(args[2], tile))
    assert all(trial.status == "ok" and "tensorize" in trial.trace for trial in recorded(db))


@pytest.mark.parametrize(
    ("name", "left", "right", "depth"),
    [("dot_int16", "int16", "int16", 2), ("dot_uint8_int8", "uint8", "int8", 4)],
)
def test_the_built_in_dot_products_are_exact(name, left, right, depth):
    def dots(rows, length):
        a, b = te.placeholder((length,), left), te.placeholder((rows, length), right)
        k = te.reduce_axis((0, length))
        return (
            a,
            b,
            te.compute(
                (rows,), lambda i: te.sum(a[k].astype("int32") * b[i, k].astype("int32"), axis=k)
            ),
        )

    _, b, c = args = dots(27, 40)
    s = schedules.create_schedule(c)
    s[b].transform_layout(lambda i, k: [i // 8, k // depth, i % 8, k % depth])
    _, _, ii, _ = s[c].tile(c.op.axis[0], c.op.reduce_axis[0], 8, depth)
    s[c].tensorize(ii, te.decl_tensor_intrin(dots(8, depth)[2].op, name=name))
    kernel, random = targets.build(s, args), np.random.default_rng(0)
    x, y = (
        random.choice([np.iinfo(t).min, np.iinfo(t).max, 3], n).astype(t)
        for t, n in [(left, 40), (right, (27, 40))]
    )
    np.testing.assert_array_equal(
        kernel(x, kernel.parameters[1].pack(y)), y.astype("int32") @ x.astype("int32")
    )
    if parse_target("llvm").architecture == "x86_64":
        assert "pmaddwd" in targets.build(s, args, "llvm -mcpu=haswell").source("asm")


@pytest.mark.parametrize(
    ("args", "sizes", "message"),
    [
        (
            product(8, 8, 9),
            (2, 8, 3),
            "spatial loops have the extents [2, 8], and the pattern's have [2, 4]",
        ),
        (product(8, 8, 9), (2, 4, 9), "reduction loops have the extents [9]"),
        (product(8, 8, 9, lambda a, b: a + b), (2, 4, 3), "its formula is not the pattern"),
        (product(8, 8, 9, dtype="float64"), (2, 4, 3), "in the same dtypes"),
    ],
)
def test_loops_that_are_not_the_pattern_are_refused(args, sizes, message, tile):
    with pytest.raises(schedules.ScheduleError, match=re.escape(message)):
        schedules.lower(tiled(args[2], tile, sizes), args)


def test_an_operand_that_is_not_contiguous_is_refused(tile):
    _, b, c = args = product(8, 8, 9)
    s = tiled(c, tile)
    s[b].transform_layout("KN->NK")
    with pytest.raises(schedules.ScheduleError, match="last dimension is contiguous"):
        schedules.lower(s, args)


def test_tensorized_loops_take_no_further_steps(tile):
    c = product(8, 8, 9)[2]
    s = tiled(c, tile)
    _, jo, _, ii, *_ = s[c].leaf_iter_vars
    for step in (
        lambda: s[c].reorder(ii, jo),
        lambda: s[c].vectorize(jo),
        lambda: s.cache_write(c, "local"),
    ):
        with pytest.raises(schedules.ScheduleError, match="tensorized"):
            step()


def test_tensorize_refuses_what_cannot_match(tile):
    a, _, c = product(8, 8, 9)
    copy = te.compute(a.shape, lambda i, j: a[i, j])
    s = schedules.create_schedule([c, copy])
    s[c].vectorize(c.op.axis[0])
    for tensor, intrinsic, message in [
        (copy, "tile", "is not from te.decl"),
        (copy, tile, "only one of"),
        (c, tile, "vectorized loop"),
    ]:
        with pytest.raises(schedules.ScheduleError, match=message):
            s[tensor].tensorize(tensor.op.axis[1], intrinsic)


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "no intrinsic 'absent'"), ("dot_int16", "another pattern")]
)
def test_the_target_must_implement_the_name_with_that_pattern(name, message):
    args = product(8, 8, 9)
    with pytest.raises(targets.TargetError, match=message):
        targets.build(
            tiled(args[2], te.decl_tensor_intrin(product(2, 4, 3)[2].op, name=name)), args
        )


def test_a_malformed_intrinsic_is_refused():
    a, _, c = product(2, 4, 3)
    for arguments, message in [
        ((a.op,), "a compute with one output"),
        ((te.compute(c.shape, lambda i, j: c[i, j]).op,), "reads placeholders alone"),
        ((product(te.var(), 4, 3)[2].op,), "constant shapes"),
        ((te.compute((3,), lambda i: te.if_then_else(i < 2, a[i, 0], 0)).op,), "guarded reads"),
        ((product(2, 4, 3, dtype="float16")[2].op,), "a bare reduction"),
        ((c.op, lambda ins, outs: None), "needs a ctypes function"),
    ]:
        with pytest.raises(te.DeclarationError, match=message):
            te.decl_tensor_intrin(*arguments)
