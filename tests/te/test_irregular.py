"""Scatters and ragged rows, against NumPy: evaluated, built plainly, and built by default."""

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from te.text import serialize
from tests.helpers import assert_same, build, whole_numbers

RANDOM = np.random.default_rng(0)


def ways(inputs, output):
    """Functions of the inputs' arrays, each of which should give the output."""
    [loaded] = serialize.load(serialize.dump([output]))
    assert serialize.dump([loaded]) == serialize.dump([output])
    yield lambda *arrays: te.evaluate(output, dict(zip(inputs, arrays, strict=True)))
    yield build(inputs, output)
    for threads in 1, 3:
        yield tuner.build([*inputs, output], f"llvm -threads={threads}")


def like(*arrays):
    return [te.placeholder(x.shape, x.dtype) for x in arrays]


@pytest.mark.parametrize(
    ("reduce", "ufunc"),
    [(te.sum, np.add), (te.max, np.maximum), (te.min, np.minimum), (None, None)],
)
def test_rows_are_scattered_as_numpy_does(reduce, ufunc):
    arrays = base, rows, values = (
        whole_numbers(50, 19),
        RANDOM.integers(50, size=9000),
        whole_numbers(9000, 19),
    )
    inputs = B, Rows, V = like(*arrays)
    expected = base.copy()
    if ufunc:
        ufunc.at(expected, rows, values)
    else:
        expected[rows] = values
    for way in ways(inputs, te.scatter(B, V.shape, lambda k, j: ((Rows[k], j), V[k, j]), reduce)):
        assert_same(way(*arrays), expected)


def test_a_scatter_costs_its_updates_and_not_those_times_its_elements():
    """The product of the two is 10**11, which no way would finish."""
    x = RANDOM.integers(400_000, size=250_000)
    [X], zeros = like(x), te.compute((400_000,), lambda i: te.const(0, "int64"))
    for way in ways([X], te.scatter(zeros, X.shape, lambda k: (X[k], 1), te.sum)):
        assert_same(way(x), np.bincount(x, minlength=400_000))


@pytest.mark.parametrize("is_in_order", [True, False])
def test_updates_that_come_in_order_are_written_straight_over_the_last(is_in_order):
    arrays = base, rows, values = (
        whole_numbers(5, 3),
        RANDOM.integers(5, size=(4, 6)),
        whole_numbers(4, 6, 3),
    )
    B, Rows, V = inputs = like(*arrays)
    Y = te.scatter(B, V.shape, lambda m, n, j: ((Rows[m, n], j), V[m, n, j]))
    s = schedules.create_schedule(Y)
    if not is_in_order:
        s[Y].reorder(*reversed(Y.op.reduce_axis))
    assert ("scatter_sum" not in str(schedules.lower(s, [*inputs, Y]))) == is_in_order
    expected = base.copy()
    expected[rows] = values
    assert_same(targets.build(s, [*inputs, Y])(*arrays), expected)


def test_a_slice_is_assigned_without_a_reduction():
    base, values = whole_numbers(6, 9), whole_numbers(4)
    inputs = B, V = like(base, values)
    output = te.scatter(B, V.shape, lambda k: ((k + 1, 8), V[k]))
    expected = base.copy()
    expected[1:5, 8] = values
    assert not output.op.reduce_axis
    for way in ways(inputs, output):
        assert_same(way(base, values), expected)


def test_so_is_one_whose_start_is_data():
    cache, new = whole_numbers(2, 9, 4), whole_numbers(2, 3, 4)
    inputs = Cache, New, Lengths = like(cache, new, np.zeros(2, "int64"))
    output = te.scatter(Cache, New.shape, lambda b, t, d: ((b, Lengths[b] + t, d), New[b, t, d]))
    expected = cache.copy()
    expected[0, 6:], expected[1, :3] = new
    assert not output.op.reduce_axis
    for way in ways(inputs, output):
        assert_same(way(cache, new, np.array([6, 0])), expected)
        with pytest.raises(te.OutOfBoundsError, match="a slice's start in axis 1"):
            way(cache, new, np.array([7, 0]))


def test_an_update_that_is_left_out_may_have_any_index():
    x = np.array([2, -7, 99, 0])
    [X], zeros = like(x), te.compute((3,), lambda i: 0.5)
    for way in ways([X], te.scatter(zeros, (4,), lambda k: (X[k], k, te.abs(X[k]) < 3))):
        assert way(x).tolist() == [3, 0.5, 0]


def test_several_tensors_take_one_update():
    X, Keys, Zeros = (
        te.constant([1, 0, 1]),
        te.constant([5, 6, 7], "int8"),
        te.constant([0.0, 0, 0]),
    )
    first, second = te.scatter([Keys, Zeros], (3,), lambda k: (X[k], (k, k / 2)))
    assert [x.tolist() for x in te.evaluate([first, second])] == [[1, 2, 7], [0.5, 1, 0]]


@pytest.mark.parametrize("index", [-1, 5, 2**40, -(2**63)])
def test_an_index_outside_the_base_is_an_error(index):
    n, B = te.var("n"), te.placeholder((5,), name="B")
    X = te.placeholder((n,), "int64")
    for way in ways([B, X], te.scatter(B, (n,), lambda k: (X[k], 1.0), te.sum, name="H")):
        with pytest.raises(te.OutOfBoundsError, match="index out of bounds for axis 0 of B, of"):
            way(np.zeros(5, "float32"), np.array([1, index, 2]))
        assert not way(np.zeros(5, "float32"), np.zeros(0, "int64")).any()


@pytest.mark.parametrize(
    ("update", "reduce", "message"),
    [
        (lambda k: 1, None, r"must return \(indices, value\)"),
        (lambda k: ((k, k), 1), None, "needs 1 indices and 1 values"),
        (lambda k: (k / 2, 1), None, "not an integer"),
        (lambda k: (k + 3, 1), None, "out of bounds|runs from 3 to 6"),
        (lambda k: (k, te.sum(k, axis=k)), None, "holds a reduction"),
        (lambda k: (k, 1), "sum", "must be te.sum, te.max"),
    ],
)
def test_a_bad_scatter_is_refused_where_it_is_declared(update, reduce, message):
    with pytest.raises(te.DeclarationError, match=message):
        te.scatter(te.placeholder((5,)), (4,), update, reduce)


def sparse_product(rows, count, columns):
    Starts, Columns = te.placeholder((rows + 1,), "int32"), te.placeholder((count,), "int32")
    Values, X = te.placeholder((count,)), te.placeholder((columns,))

    def row(i):
        k = te.reduce_axis((Starts[i], Starts[i + 1]), "k")
        return te.sum(Values[k] * X[Columns[k]], axis=k)

    return [Starts, Columns, Values, X], te.compute((rows,), row, "Y")


@pytest.mark.parametrize("sizes", [(200_000, 500_000), (te.var("rows"), te.var("count"))])
def test_ragged_rows_cost_their_terms(sizes):
    starts = np.sort(RANDOM.integers(500_001, size=200_001, dtype="int32"))
    columns, values = RANDOM.integers(70, size=500_000, dtype="int32"), whole_numbers(500_000)
    x = whole_numbers(70)
    expected = np.diff(np.append(0, np.cumsum(values * x[columns], dtype="int64"))[starts])
    for way in ways(*sparse_product(*sizes, 70)):
        assert_same(way(starts, columns, values, x), expected.astype("float32"))


@pytest.mark.parametrize("starts", [[0, 2, 6], [-1, 2, 5]])
def test_a_row_that_leaves_its_tensor_is_an_error(starts):
    arrays = np.array(starts, "int32"), np.zeros(5, "int32"), *np.ones((2, 5), "float32")
    for way in ways(*sparse_product(2, 5, 5)):
        with pytest.raises(
            te.OutOfBoundsError, match="'Y' got an index out of bounds for the ends"
        ):
            way(*arrays)
        assert way(np.array([4, 1, 3], "int32"), *arrays[1:]).tolist() == [0, 2]


def test_an_axis_that_indexes_nothing_needs_bounds_with_a_range():
    N = te.placeholder((3,), "int64")

    def triangle(limit):
        return te.compute(
            (3,), lambda i: te.sum(k := te.reduce_axis((0, limit(N[i])), "k"), axis=k)
        )

    with pytest.raises(te.DeclarationError, match="nothing limits reduce axis 'k'"):
        triangle(lambda n: n)
    for way in ways([N], triangle(lambda n: te.min(n, 100))):
        assert way(np.array([4, -2, 1000])).tolist() == [6, 0, 4950]


def test_the_tuner_makes_up_valid_indices():
    inputs, Y = sparse_product(300, 4000, 50)
    Bins = te.placeholder((300,), "int32")
    H = te.scatter(te.constant(np.zeros(7, "float32")), (300,), lambda i: (Bins[i], Y[i]), te.sum)
    kernel = tuner.tune([*inputs, Bins, H], trials=4)
    starts, ones = np.arange(301, dtype="int32") * 2, np.ones(4000, "float32")
    bins = np.arange(300, dtype="int32") % 7
    got = kernel(starts, np.zeros(4000, "int32"), ones, ones[:50], bins)
    assert_same(got, 2 * np.bincount(bins).astype("float32"))
