"""`pack_terms` and `unroll_reduction`: what they declare, and what they refuse."""

import numpy as np
import pytest

import schedules
import targets
import te
from schedules import ScheduleError
from tests.helpers import assert_same
from tests.narrow_products import convolution, default_schedule, extreme, matmul

BYTES = ["uint8", "int8"]


def packed(args, fields):
    """The schedule, having checked its result, and the shape of each stage that it has added."""
    *inputs, output = args
    s = schedules.create_schedule(output)
    declared = len(s.tensors)
    s.pack_terms(output, output.op.reduce_axis[-1], fields)
    arrays = {x: extreme(x.shape, x.dtype) for x in inputs}
    assert_same(targets.build(s, args)(*arrays.values()), te.evaluate(output, arrays))
    return {x.name.rpartition(".")[2] + str(n): x.shape for n, x in enumerate(s.tensors[declared:])}


def dot(term, *inputs, **options):
    k = te.reduce_axis((0, 8), "k")
    where = options.pop("where", lambda i, k: None)
    return [*inputs, te.compute((4,), lambda i: te.sum(term(i, k), k, where(i, k), **options), "C")]


def test_the_last_word_is_padded():
    shapes = packed(matmul(3, 5, 10, *BYTES), BYTES)
    assert shapes == {"fields0": (3, 12), "words1": (3, 3), "fields2": (12, 5), "words3": (3, 5)}


@pytest.mark.parametrize(("fields", "sums"), [(BYTES, (5,)), (BYTES[::-1], (3,))])
def test_a_sign_that_is_moved_takes_the_sums_of_the_other_factor(fields, sums):
    assert packed(matmul(3, 5, 10, "int8", "int8"), fields)["sums4"] == sums


def test_a_zero_point_that_makes_a_byte_signed_needs_no_sums():
    assert len(packed(convolution(5, 8, 2, "uint8", "uint8", (0, 128)), BYTES)) == 4


def test_a_window_has_a_word_for_each_pixel_and_not_for_each_tap():
    shapes = packed(convolution(5, 8, 2, "uint8", "uint8", (7, 100)), BYTES)
    assert (shapes["words1"], shapes["sums4"], shapes["totals5"]) == ((7, 7, 2), (7, 7), (5, 5))


@pytest.mark.parametrize(("is_constant", "words"), [(True, 4), (False, 8)])
def test_constants_of_four_bits_stay_two_to_a_byte(is_constant, words):
    assert packed(matmul(3, 5, 32, "int8", "uint4", is_constant), BYTES[::-1])["words3"] == (
        words,
        5,
    )


def test_rows_that_are_gathered_are_still_checked():
    Table, Rows = te.placeholder((5, 8), "uint8"), te.placeholder((4,), "int64")
    V = te.placeholder((8,), "int8")
    args = dot(lambda i, k: Table[Rows[i], k].astype("int32") * V[k], Table, Rows, V)
    s = schedules.create_schedule(args[-1])
    s.pack_terms(args[-1], args[-1].op.reduce_axis[0], BYTES)
    kernel, table, v = (
        targets.build(s, args),
        extreme((5, 8), "uint8"),
        extreme((8, 2), "int8")[:, 1],
    )
    assert_same(kernel(table, np.array([4, 0, 0, 2]), v), table[[4, 0, 0, 2]].astype("int32") @ v)
    with pytest.raises(te.OutOfBoundsError):
        kernel(table, np.array([5, 0, 0, 2]), v)


def test_a_gather_is_packed_only_together_with_the_condition_that_guards_it():
    Table, At = te.placeholder((5,), "int8", "Table"), te.placeholder((8,), "int64", "At")

    def product_where(test):
        def term(i, k):
            return te.if_then_else(test(i, k), A[i, k].astype("int32") * Table[At[k]], 0)

        args = dot(term, A, Table, At)
        s = schedules.create_schedule(args[-1])
        s.pack_terms(args[-1], args[-1].op.reduce_axis[0], BYTES)
        return targets.build(s, args)

    a, table = extreme((4, 8), "uint8"), np.arange(1, 6, dtype="int8")
    sums = product_where(lambda i, k: At[k] < 5)(a, table, np.arange(8))
    assert_same(sums, a[:, :5].astype("int32") @ table)
    with pytest.raises(ScheduleError, match="in bounds only under the sum's condition"):
        product_where(lambda i, k: A[i, k] > 0)


@pytest.mark.parametrize("dtype", ["int16", "uint32", "int32", "int64", "float32"])
def test_a_factor_that_every_term_has_multiplies_the_sum(dtype):
    X, Y = te.placeholder((4, 8), "uint8"), te.placeholder((8,), "uint8")
    Scales = te.placeholder((4,), "bool" if dtype == "float32" else "int8")

    def term(i, k):
        x, y, scale = (value.astype(dtype) for value in (X[i, k], Y[k], Scales[i]))
        return -(3 * x * y * scale)

    packed(dot(term, X, Y, Scales, dtype=dtype), BYTES)


def test_a_factor_that_wraps_around_before_the_sum_stays_in_its_term():
    packed(dot(lambda i, k: (B[k] * 3).astype("int8").astype("int32") * A[i, k], A, B), BYTES[::-1])


def test_a_float_sum_of_bytes_that_cannot_be_rounded_is_one_of_integers():
    Centred = te.compute((4, 8), lambda i, k: A[i, k].astype("float32") - 100)
    packed(dot(lambda i, k: Centred[i, k] * B[k] * 64, A, B, where=lambda i, k: k > i), BYTES)


def test_a_cast_to_bool_is_not_taken_for_one_that_keeps_the_low_bits():
    args = dot(lambda i, k: A[i, k].astype("bool").astype("int8") * B[k], A, B, dtype="int8")
    packed(args, BYTES)


def test_a_clip_does_not_bound_a_float_that_becomes_a_bool():
    X = te.placeholder((4,), "float32", "X")

    def term(i, k):
        return (A[i, k].astype("int32") - te.min(-te.abs(X[i]), 0).astype("bool")) * B[k]

    packed(dot(term, A, B, X), BYTES)


def test_an_input_need_not_be_aligned_to_a_word():
    args = matmul(8, 16, 64, *BYTES)
    kernel = targets.build(default_schedule(args, "llvm"), args)
    a, b = extreme((8, 67), "uint8"), extreme((64, 16), "int8")
    for view in a[:, 1:65], a.reshape(-1)[3:515].reshape(8, 64):
        assert_same(kernel(view, b), view.astype("int32") @ b)


A, B = te.placeholder((4, 8), "uint8", "A"), te.placeholder((8,), "int8", "B")
WIDE, HALF = te.placeholder((8,), "int16", "Wide"), te.placeholder((8,), "float16", "Half")


@pytest.mark.parametrize(
    ("term", "options", "fields", "message"),
    [
        (lambda i, k: A[i, k].astype("int32") + B[k], {}, BYTES, "not a sum of products"),
        # float32 would round these: a sum that may pass 2**24, and a fraction.
        (lambda i, k: A[i, k].astype("float32") * B[k] * 65, {}, BYTES, "not a sum of products"),
        (lambda i, k: (A[i, k].astype("float32") - 0.5) * B[k], {}, BYTES, "not a sum of products"),
        # This product wraps around at 8 bits, before it is widened.
        (lambda i, k: (B[k] * B[k]).astype("int8"), {"dtype": "int32"}, BYTES, "not a sum of"),
        (lambda i, k: A[i, k].astype("int32") * WIDE[k], {}, BYTES, "-32768 to 32767, which int8"),
        (lambda i, k: A[i, k].astype("int32") * B[k], {}, ["uint7", "int8"], "0 to 255, which"),
        (lambda i, k: A[i, k].astype("int32") * B[k], {}, ["uint8", "int16"], "must be one of"),
        (lambda i, k: A[i, k].astype("int32") * B[k], {}, "uint8", "must be one of"),
        (
            lambda i, k: A[i, k].astype("int32") * B[k],
            {},
            ["bfloat16"] * 2,
            "bfloat16 does not hold",
        ),
        (lambda i, k: HALF[k] * HALF[k], {}, ["bfloat16"] * 2, "is float16, which bfloat16"),
        (lambda i, k: WIDE[k].astype("int64") * WIDE[k], {}, ["int16"] * 2, "more than 32 bits"),
        (
            lambda i, k: HALF[k] * HALF[k],
            {"where": lambda i, k: k <= i},
            ["float32"] * 2,
            "its condition",
        ),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(term, options, fields, message):
    [C] = dot(term, **options)
    s = schedules.create_schedule(C)
    before = len(s.stages)
    with pytest.raises(ScheduleError, match=f"cannot pack the terms of 'C': .*{message}"):
        s.pack_terms(C, C.op.reduce_axis[0], fields)
    assert (len(s.stages), s[C].op) == (before, C.op)


def test_the_axis_must_be_a_reduce_axis_that_is_not_scheduled_yet():
    C = matmul(3, 5, 8, *BYTES)[-1]
    s = schedules.create_schedule(C)
    with pytest.raises(ScheduleError, match="'i' is not one of its reduce axes"):
        s.pack_terms(C, C.op.axis[0], BYTES)
    _, inner = s[C].split(C.op.reduce_axis[0], 4)
    with pytest.raises(ScheduleError, match="Call pack_terms first"):
        s.pack_terms(C, inner, BYTES)


def test_an_unrolled_reduction_keeps_its_condition_and_its_order_of_ties():
    def combine(x, y):
        return te.if_then_else(y[1] > x[1], y[0], x[0]), te.max(x[1], y[1])

    argmax = te.comm_reducer(combine, lambda *t: (te.const(-1, t[0]), te.min_value(t[1])))
    k = te.reduce_axis((1, 8), "k")
    At, _ = te.compute((4,), lambda i: argmax((k, A[i, k] // 128), axis=k, where=k >= 2 * i))
    s, a = schedules.create_schedule(At), extreme((4, 8), "uint8")
    s.unroll_reduction(At)
    at, _ = targets.build(s, [A, *At.op.outputs])(a)
    assert_same(at, te.evaluate(At, {A: a}))


@pytest.mark.parametrize("extent", [65, te.var("n")])
def test_only_a_short_reduction_is_unrolled(extent):
    X, k = te.placeholder((extent,)), te.reduce_axis((0, extent))
    S = te.compute((), lambda: te.sum(X[k], k), "S")
    with pytest.raises(ScheduleError, match="'S': it needs one of 1 to 64 terms"):
        schedules.create_schedule(S).unroll_reduction(S)
