"""What `te.gradient` gives for the language's own constructs, and what that costs."""

import math

import numpy as np
import pytest

import te
import tuner
from te.lang.irregular import irregularity
from te.lang.tensor import input_placeholders, operations
from tests.attention import by_softmax, by_where, operands, scores
from tests.fuzz import gradients
from tuner.workload import Workload


def vector(length=4, name="X", dtype="float64"):
    return te.placeholder((length,), dtype, name)


def values(tensors, arrays):
    used = input_placeholders(operations(x.op for x in tensors))
    return [x.tolist() for x in te.evaluate(tensors, {x: arrays[x] for x in used})]


def of_sum(y, arrays):
    """The gradients of the sum of `y`, for the inputs that are floats."""
    floats = [x for x in arrays if "float" in x.dtype]
    return values(
        te.gradient(y, floats, te.compute(y.shape, lambda *_: te.const(1, y.dtype))), arrays
    )


def checked(outputs, seed=0, sizes=None, **integers):
    """Twice, against finite differences, and as a kernel."""
    rng, arrays = np.random.default_rng(seed), {}
    for x in input_placeholders(operations(x.op for x in outputs)):
        shape = [extent.at(sizes or {}) for extent in x.extents]
        arrays[x] = np.asarray(integers.get(x.name, rng.uniform(0.2, 1, shape)), x.dtype)
    first, arrays = gradients.checked_gradients(outputs, sizes or {}, arrays, seed)
    gradients.check_kernel(first, arrays)
    gradients.checked_gradients(first, sizes or {}, arrays, seed + 1)


@pytest.mark.parametrize(("kind", "count"), [("plain", 80), ("scans", 25), ("irregular", 50)])
def test_random_programs_agree_with_finite_differences(kind, count, request):
    seeds = range(count * request.config.getoption("--sweep"))
    drawn = {seed: x for seed in seeds if (x := gradients.draw(kind, seed))}
    for n, (seed, (outputs, sizes, arrays)) in enumerate(drawn.items()):
        first, arrays = gradients.checked_gradients(outputs, sizes, arrays, seed)
        if first and n % 10 == 0:
            gradients.check_kernel(first, arrays)
        if first and kind != "scans" and n % 3 == 0:
            gradients.checked_gradients(first, sizes, arrays, seed)
    assert len(drawn) > len(seeds) / 3


FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan sinh cosh tanh"
FUNCTIONS += " asin acos atan asinh atanh"


def test_every_function_has_a_first_and_a_second_derivative():
    X, Y = vector(), vector(name="Y")
    unary = [getattr(te, name) for name in FUNCTIONS.split()] + [lambda x: te.acosh(x + 1)]
    binary = [te.atan2, te.power, te.fmod, lambda x, y: x % y, lambda x, y: x / y + x // y]
    formulas = [lambda i, f=f: f(X[i] * 0.9) for f in unary]
    formulas += [lambda i, f=f: f(X[i], Y[i]) for f in binary] + [lambda i: X[i] ** 2.5]
    rng = np.random.default_rng(0)
    for formula in formulas:
        outputs, arrays = [te.compute((4,), formula)], {x: rng.uniform(0.2, 1, 4) for x in (X, Y)}
        for order in (1, 2):
            outputs, arrays = gradients.checked_gradients(outputs, {}, arrays, order)


def test_ties_share_evenly_however_the_maximum_is_written():
    X, k = vector(3), te.reduce_axis((1, 3))
    for largest in (
        lambda: te.max(X[0], X[1], X[2]),
        lambda: te.max(X[k], axis=k, init=X[0]),
        lambda: -te.min(te.min(-X[0], -X[1]), -X[2]),
    ):
        for given, shares in ([5, 5, 5], [1 / 3] * 3), ([5, 1, 5], [0.5, 0, 0.5]):
            assert of_sum(te.compute((), largest), {X: given}) == [pytest.approx(shares)]


def test_a_branch_that_is_not_taken_gives_zero_and_not_nan():
    X = vector(3)
    roots = te.compute((3,), lambda i: te.sqrt(X[i]))
    for root in (lambda i: te.sqrt(X[i]), lambda i: roots[i]):
        Y = te.compute((3,), lambda i, root=root: te.if_then_else(X[i] > 0, root(i), 0))
        with np.errstate(all="ignore"):
            assert of_sum(Y, {X: [-1, 0, 4]}) == [[0, 0, 0.25]]


def test_a_product_is_right_where_factors_are_zero():
    X, k = te.placeholder((3, 3), "float64"), te.reduce_axis((0, 3))
    product = te.comm_reducer(lambda a, b: a * b, lambda dtype: 1)
    Y = te.compute((3,), lambda i: product(X[i, k], axis=k))
    expected = [[12, 8, 6], [0, 8, 0], [0, 0, 0]]
    assert of_sum(Y, {X: [[2, 3, 4], [2, 0, 4], [0, 0, 4]]}) == [expected]


def test_reducers_of_tuples_and_those_that_do_not_commute():
    A, B, k = vector(5, "A"), vector(5, "B"), te.reduce_axis((0, 5))
    composed = te.comm_reducer(lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), lambda *_: (1, 0))
    moments = te.comm_reducer(lambda x, y: (x[0] + y[0], x[1] + y[1]), lambda *_: (0, 0))
    checked(te.compute((5,), lambda i: composed((A[k], B[k]), axis=k, where=k <= i)))
    checked(te.compute((), lambda: moments((A[k] * B[k], A[k] ** 2), axis=k)))


def test_a_recurrent_layer_of_symbolic_length():
    n = te.var("n")
    X, W = te.placeholder((n, 3), "float64", "X"), te.placeholder((3, 3), "float64", "W")
    H, first = te.placeholder((n, 3), "float64"), te.placeholder((1, 3), "float64", "first")
    k = te.reduce_axis((0, 3))
    mixed = te.compute((n, 3), lambda t, j: te.sum(H[t - 1, k] * W[k, j], axis=k))
    update = te.compute((n, 3), lambda t, j: te.tanh(mixed[t, j] + X[t, j]))
    checked([te.scan(first, update, H)], sizes={n.var: 6})


def test_a_filter_that_feeds_back_several_rows():
    X, A, S, k = vector(9), vector(3, "A"), vector(9, "S"), te.reduce_axis((0, 3))
    update = te.compute((9,), lambda t: te.sum(A[k] * S[t + 1 + k], axis=k) / 3 + X[t])
    checked([te.scan(vector(3, "last"), update, S, reverse=True)])


def test_a_strided_convolution_of_symbolic_size():
    n = te.var("n")
    X, W = te.placeholder((1, 2, n), "float64", "X"), te.placeholder((3, 2, 3), "float64", "W")
    checked([te.ops.conv(X, W, strides=2, padding=1)], sizes={n.var: 8})


def terms_of(tensors):
    """That their reductions take."""
    ops = [op for op in Workload(tensors).operations if op.reduce_axis]
    extents = ((x.extent for x in (*op.axis, *op.reduce_axis)) for op in ops)
    counts = (math.prod(map(int, own)) for own in extents)
    pairs = zip(map(irregularity, ops), ops, counts, strict=True)
    return sum(found.terms(op, {}) if found else count for found, op, count in pairs)


@pytest.mark.parametrize(
    ("window", "stride", "dilation"), [(3, 2, 1), (4, 4, 1), (5, 3, 2), (1, 2, 1)]
)
def test_a_strided_convolutions_gradient_does_not_multiply_by_its_holes(window, stride, dilation):
    X, W = te.placeholder((1, 8, 120, 120)), te.placeholder((8, 8, window, window))
    Y = te.ops.conv(X, W, strides=stride, dilations=dilation)
    for gradient in te.gradient(Y, [X, W], te.placeholder(Y.shape)):
        assert terms_of([gradient]) <= 1.15 * terms_of([Y])


def test_gathers_and_sparse_rows_cost_only_their_terms():
    Starts, Columns = vector(1001, "Starts", "int32"), vector(5000, "Columns", "int32")
    Values, X = vector(5000, "Values"), vector(1000)

    def row(i):
        k = te.reduce_axis((Starts[i], Starts[i + 1]))
        return te.sum(Values[k] * X[Columns[k]], axis=k)

    for gradient in te.gradient(te.compute((1000,), row), [Values, X], vector(1000, "head")):
        assert terms_of([gradient]) <= 5000


@pytest.mark.parametrize("spelling", [by_softmax, by_where])
def test_attentions_gradient_stores_no_scores(spelling):
    Q, K, V = operands(2, 1024, 1024, 16)
    Y, head = spelling(scores(Q, K), V, lambda i, j: j <= i), te.placeholder(Q.shape)
    kernel = tuner.build([Q, K, V, head, *te.gradient(Y, [Q, K, V], head)], "llvm -threads=1")
    assert kernel.workspace_bytes < 1024 * 1024 * 4 / 2


def test_without_a_head_it_is_the_jacobian():
    X = vector(3)
    sums = te.ops.cumsum(te.compute((3,), lambda i: X[i] ** 2))
    assert values(te.gradient(sums, X), {X: [1, 2, 3]}) == [[[2, 0, 0], [2, 4, 0], [2, 4, 6]]]
    [slope] = te.gradient(te.ops.reduce_prod(X), X)
    assert values(te.gradient(slope, X), {X: [1, 2, 3]}) == [[[0, 3, 2], [3, 0, 1], [2, 1, 0]]]


def test_each_input_gets_a_tensor_of_its_own_even_if_nothing_depends_on_it():
    A, B, Unused, head = (vector(2, name, "float16") for name in ("A", "B", "Unused", "head"))
    total = te.ops.add(A, B)
    found = te.gradient(te.ops.multiply(total, 3), [A, B, Unused, total], head)
    kernel = tuner.build([head, *found])
    assert [x.tolist() for x in kernel(np.float16([1, 2]))] == [[3, 6], [3, 6], [0, 0], [3, 6]]
    assert [x.name for x in found[:3]] == ["A.grad", "B.grad", "Unused.grad"]


class Sort(te.Operator):
    def output_shapes(self, x):
        return [x.shape]

    def output_types(self, x):
        return [x.dtype]

    def run(self, inputs, outputs, workspace):
        return np.sort(inputs[0])


class Rounded(te.Operator):
    def formula(self, x):
        return te.compute(x.shape, lambda i: te.round(x[i]))

    def gradient(self, inputs, outputs, heads):
        return heads


class Wrapped(te.Operator):
    def formula(self, x):
        return Rounded()(x)


def test_an_operator_may_have_its_own_also_inside_another():
    X = vector(2)
    for rounded in Rounded()(X), Wrapped()(X):
        Y = te.compute((2,), lambda i, x=rounded: x[i] ** 2)
        assert of_sum(Y, {X: [1.2, 2.7]}) == [[2, 6]]


def test_what_has_none_is_named():
    X, head = vector(), vector(name="head")
    ordered = te.extern((4,), [X], lambda ins, outs: np.sort(ins[0]), name="ordered")
    flipped = te.compute((4,), lambda i: (X[i].view("int64") ^ 1).view("float64"), name="flipped")
    short = type("Short", (Rounded,), {"gradient": lambda *_: [vector(3)]})()
    for arguments, message in [
        ((ordered, X, head), "'ordered' has no gradient, since it is an extern"),
        ((Sort()(X), X, head), "Give Sort a gradient method"),
        ((flipped, X, head), "'flipped' has no gradient, since it makes a float of bits"),
        ((short(X), X, head), r"Short: its gradient for Tensor\('X'"),
        ((te.ops.argmax(X), X), "only floats have gradients"),
        ((te.ops.relu(X), X, vector(5)), "must have the dtype of .* and end in its shape"),
        (([te.ops.relu(X)] * 2, X), "needs a head for each"),
    ]:
        with pytest.raises(te.DeclarationError, match=message):
            te.gradient(*arguments)
    assert te.gradient(te.ops.add(ordered, head), head, head)
