"""What has no meaning is refused when it is declared, with the cause and a way out."""

import math
import re

import numpy as np
import pytest

import te
from te.text import serialize

A, M = te.placeholder((8,), name="A"), te.placeholder((8, 8), name="M")
I = te.placeholder((8,), "int8", name="I")
n = te.var("n")
S = te.placeholder((n,), name="S")
r, q = te.reduce_axis((0, 8), "r"), te.reduce_axis((0, 8), "q")


def over(formula, shape=(8,)):
    return lambda: te.compute(shape, formula, name="B")


def reducer(combine, identity, terms=A[r]):
    return lambda: te.comm_reducer(combine, lambda *_: identity, name="mine")(terms, axis=r)


OTHER = te.compute((8,), lambda other: A[other])
REFUSALS = {
    "'B' reads 'A' out of bounds: index `i + 1` runs from 1 to 8": over(lambda i: A[i + 1]),
    "index `i - 1` runs from -1 to 6, but dimension 0 has extent 8": lambda: te.evaluate(
        over(lambda i: A[i - 1])()  # Until it is used, this may be the update of a scan.
    ),
    "index `i + r` runs from 0 to 14": over(lambda i: te.sum(A[i + r], r)),
    "index `i + 2` runs from 2 to 8": over(lambda i: te.if_then_else(i < 7, A[i + 2], 0)),
    "'B' reads 'S' out of bounds: index `i + 1` reaches n": over(lambda i: S[i + 1], (n,)),
    "cannot decide `i == j`": over(lambda i, j: 1 if i == j else 0, (8, 8)),
    "Write te.if_then_else(c, a, b) for `if`": over(lambda i: A[i] if i < 4 else 0),
    "te.all and te.any for `and`": over(lambda i: 0 < i < 4),
    "te.max and te.min for max and min": over(lambda i: max(A[i], 0)),
    "cannot use `A[i]` as a number": over(lambda i: math.exp(A[i])),
    "wrap an array in te.constant": over(lambda i: [1, 2][i]),
    "cannot use `r` as a number": over(lambda i: te.sum(np.ones(8)[r] * A[r], r)),
    "cannot use `i % 2` as a number": over(lambda i: np.ones((2, 2))[0, i % 2]),
    "np.exp cannot take `A[i]`: it has no value until the kernel runs. Use te.exp": over(
        lambda i: np.exp(A[i])
    ),
    "Use te.atan2": lambda: np.arctan2(1, A[0]),
    "Use te.max": lambda: np.maximum(A[0], 0),
    "Use te.where": lambda: np.where(A[0] > 0, A[0], 0),
    "Use te.sum": lambda: np.sum(A[r], axis=r),
    "np.cbrt cannot take": lambda: np.cbrt(A[0]),
    "expected an expression or a number, got array": lambda: np.ones(2) * A[0],
    "te.var('x') is an extent, so it cannot be float32": lambda: te.var("x", "float32"),
    "reduce axis 'k' needs (start, stop), got 8": lambda: te.reduce_axis(8, "k"),
    "'k' stops at 2, before its start 5": lambda: te.reduce_axis((5, 2), "k"),
    "must be an integer with no": over(lambda i: te.reduce_axis((0, te.constant([1.0] * 100)[i]))),
    "the formula of 'B' returns nothing": over(lambda i: []),
    "'B' holds 2 reductions": over(lambda i: te.sum(A[r], r) + te.max(A[q], q)),
    "the shape of 'B' has a negative extent": over(lambda i: 0, (-1,)),
    "each extent of 'B' must be an integer or arithmetic on te.var": over(lambda i: 0, (2.5,)),
    "'B' has 25 dimensions; the limit is 24": over(lambda *i: 0, (1,) * 25),
    "the limit is 2**56 elements": over(lambda *i: 0, (2**30, 2**30)),
    "'B' uses reduce axis 'r' outside a reduction over it": over(lambda i: A[r]),
    "'B' uses 'other', which belongs to another formula": over(lambda i: A[OTHER.op.axis[0]]),
    "its formula must be a function of 1 indices": over(lambda i, j: 0),
    "dtype 'complex64' is not supported": lambda: te.placeholder((1,), "complex64"),
    "dtype 'real' is not supported": lambda: A[0].astype("real"),
    "dtype 'i4,(' is not supported": lambda: A[0].astype("i4,("),
    "dtype None is not supported": lambda: A[0].astype(None),
    "300 does not fit int8": lambda: I[0] + 300,
    "expected an expression or a number, got None": over(lambda i: None),
    "expected an expression or a number, got 'one'": lambda: te.const("one", "float32"),
    "cannot make an array of the value of 'W'": lambda: te.constant([[1], [2, 3]], name="W"),
    "300 out of bounds for int8": lambda: te.constant([300], "int8"),
    "400 does not fit int8": lambda: te.const(np.int64(400), "int8"),
    "needs (start, stop), got range(0, 2)": lambda: te.reduce_axis(range(2)),
    "give it all its indices": over(lambda i: A),
    "an integer can only be raised to a literal power": lambda: I[0] ** I[1],
    "bitwise_and is not defined for float32 and int": lambda: A[0] & 1,
    "is not a reduce axis, so where= has nothing to filter": lambda: te.max(A[0], 1, where=True),
    "fcombine of reducer 'mine' gives 2 values for 1": reducer(lambda x, y: (x, y), 0),
    "fcombine of reducer 'mine' gives bool for a float32": reducer(lambda x, y: x < y, 0),
    "fidentity of reducer 'mine' may use only its arguments": reducer(te.max, A[0]),
    "reducer 'mine' was given nothing to reduce": reducer(lambda x, y: x, (), ()),
    "sum needs axes made by te.reduce_axis, got `i`": over(lambda i: te.sum(A[i], i)),
    "sum was given the same axis twice": lambda: te.sum(A[r], [r, r]),
    "a reduction over `r` takes one condition": lambda: te.max(A[r], r, A[r] > 0, A[r] < 1),
    "cannot view float32 `A[0]` as int64": lambda: A[0].view("int64"),
    "cannot view int8 `I[0]` as bool": lambda: te.reinterpret("bool", I[0]),
    "popcount is not defined for float32": lambda: te.popcount(A[0]),
    "takes 1 indices, got 2": lambda: A[0, 0],
    "is one tensor; put it in a list": lambda: list(A),
    "'A' cannot be sliced": lambda: A[1:],
    "index `i.astype(\"float64\") / 2.0` of 'A' is float64": over(lambda i: A[i / 2]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal_names_the_cause(message):
    with pytest.raises(te.DeclarationError, match=re.escape(message)):
        REFUSALS[message]()


@pytest.mark.parametrize(
    "use", ["x + 1", "2 * x", "x // 2", "x % 2", "x**2", "abs(x)", "x == 0", "x != 0", "bool(x)"]
)
def test_a_read_that_is_an_index_short_is_refused(use):
    with pytest.raises(te.DeclarationError, match="with 1 of its 2 indices is not a single value"):
        eval(use, {"x": M[0]})


@pytest.mark.parametrize(
    "use", ["A + 1", "2 * A", "-A", "A < 0", "A == 0", "A[0] + A", "te.exp(A)", "np.exp(A)"]
)
def test_arithmetic_on_a_whole_tensor_is_refused(use):
    with pytest.raises(te.DeclarationError, match="give it all its indices"):
        eval(use)


def test_rows_can_be_indexed_one_dimension_at_a_time():
    m = np.arange(64, dtype="float32").reshape(8, 8)
    assert (te.evaluate(te.compute((8, 8), lambda i, j: M[j][i]), {M: m}) == m.T).all()


def test_a_constant_is_a_copy():
    values = np.arange(3)
    W = te.constant(values)
    values[:] = 9
    assert te.evaluate(te.compute((3,), lambda i: W[i])).tolist() == [0, 1, 2]


def test_a_constant_is_converted_as_a_formula_would_convert_it():
    W = te.constant(np.array([[np.nan, 1e20], [-1e20, 2.7]]).T, "int8")
    assert te.evaluate(W).tolist() == [[0, -128], [127, 2]]


def test_numpys_scalars_and_its_functions_of_any_object_still_work():
    B = te.compute(8, lambda i: (np.float32(2) * A[i], np.int8(3) < I[i], np.ndim(I[i]) + I[i] + 4))
    doubled, is_large, line = te.evaluate(B, {A: np.arange(8.0).tolist(), I: list(range(8))})
    assert (doubled.dtype, doubled[5], is_large.sum(), line[3]) == ("float32", 10, 4, 7)


def test_an_index_error_of_the_formulas_own_is_left_alone():
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        te.compute(8, lambda i: A[i] * np.ones(3)[3])


def test_tags_and_attributes_are_kept_and_change_no_key():
    @te.tag_scope("outer")
    def declare():
        with te.tag_scope("inner"):
            first = te.compute(8, lambda i: A[i] + 1, attrs={"rate": 2})
        return (
            first,
            te.compute(8, lambda i: A[i] + 1),
            te.compute(8, lambda i: A[i] + 1, tag="own"),
        )

    tensors = [*declare(), te.compute(8, lambda i: A[i] + 1)]
    assert [x.op.tag for x in tensors] == ["inner", "outer", "own", ""]
    assert tensors[0].op.attrs["rate"] == 2 and not tensors[1].op.attrs
    assert len({serialize.structure_key(serialize.dump([x])) for x in tensors}) == 1


def test_an_axis_gives_its_range_and_a_variable_for_formulas():
    k = te.reduce_axis((2, 8))
    assert (k.dom.min, k.dom.extent, k.dom.extent.value) == (2, 6, 6)
    assert te.compute(n, lambda i: S[i]).op.axis[0].dom.extent.same_as(n)

    def formula(i):
        term = te.if_then_else(k.var == 3, 100, 2 * k.var + I[k.var - 1] + (i.var < 1))
        return te.sum(term, axis=k, where=~k.var.equal(7)) + k.dom.extent

    assert te.evaluate(te.compute(2, formula), {I: list(range(8))}).tolist() == [157, 153]


def test_a_message_shows_which_result_of_a_reduction_it_means():
    X, k = te.placeholder((4,), name="X"), te.reduce_axis((0, 4), name="k")
    both = te.comm_reducer(lambda x, y: (x[0] + y[0], x[1] * y[1]), lambda *_: (0, 1), name="both")
    results = both((X[k], -X[k]), axis=k)
    assert list(map(repr, results)) == [f"both((X[k], -X[k]), axis=k)[{n}]" for n in (0, 1)]
