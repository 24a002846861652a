"""Products, reductions, normalizations, elementwise operators and activations."""

import functools

import numpy as np
import pytest

import te
from te import ops
from tests.te.ops.common import Case, assert_refused, onnx_runtime


def broadcastable(case, shape):
    return [case.choice(n, n, 1) for n in shape[case.integer(0, len(shape)) :]]


def test_matmul_matches_numpy(cases):
    for case in cases(40, compiled=6):
        (m, k, n), batch = case.integers(1, 19, 3), case.integers(1, 3, 2)
        a = case.array(*case.choice([k], *[[*broadcastable(case, batch), m, k]] * 3))
        b = case.array(*case.choice([k], *[[*broadcastable(case, batch), k, n]] * 3))
        flips = [x.ndim > 1 and case.choice(False, True) for x in (a, b)]
        given = [
            np.ascontiguousarray(x.mT) if flip else x for x, flip in zip((a, b), flips, strict=True)
        ]
        matmul = functools.partial(ops.matmul, transpose_a=flips[0], transpose_b=flips[1])
        case.check(
            matmul,
            given,
            (a.astype(float) @ b).astype("f"),
            tolerance=1e-5 if a.ndim + b.ndim > 2 else 1e-3,
        )


def test_integer_products_can_be_summed_in_a_wider_dtype():
    case = Case(0)
    a, b = case.array(3, 5, 40, dtype="uint8"), case.array(3, 40, 17, dtype="int8")
    case.check(functools.partial(ops.batch_matmul, dtype="int32"), [a, b], a.astype("int32") @ b)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dense_matches_gemm(dtype, cases):
    for case in cases(6, compiled=2):
        (m, k, n), flip = case.integers(1, 40, 3), case.integer(0, 1)
        x, w = case.array(m, k, dtype=dtype), case.array(*[k, n][:: -1 if flip else 1], dtype=dtype)
        b = case.choice(None, case.array(n, dtype=dtype))
        want = onnx_runtime(
            "Gemm", *(a if a is None else a.astype("f") for a in (x, w, b)), transB=flip
        )
        dense = functools.partial(ops.dense, weights=w, bias=b, transpose_weights=flip)
        case.check(dense, [x], want.astype(dtype), tolerance=max(np.finfo(dtype).eps, 1e-6))


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min", "Prod", "L2"])
def test_reductions_match_onnx_runtime(kind, cases):
    for case in cases(15, compiled=2):
        x, keep = (
            np.abs(case.array(*case.integers(1, 4, case.integer(1, 4)))) + 0.5,
            case.integer(0, 1),
        )
        axes = case.choice(
            None, case.random.permutation(x.ndim)[: case.integer(1, x.ndim)] - x.ndim
        )
        want = onnx_runtime(f"Reduce{kind}", x, axes, keepdims=keep)
        reduce = functools.partial(getattr(ops, f"reduce_{kind.lower()}"), axes=axes, keepdims=keep)
        case.check(reduce, [x], want, tolerance=1e-5)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_index_of_an_extreme_matches_numpy_with_ties_and_nan(name, cases):
    for case in cases(15):
        x = np.round(case.array(*case.integers(1, 19, case.integer(1, 3))))
        x[x > 1.5] = np.nan
        axis, keep, last = (
            case.integer(0, x.ndim - 1),
            case.choice(False, True),
            case.choice(False, True),
        )
        want = getattr(np, name)(np.flip(x, axis) if last else x, axis, keepdims=keep)
        find = functools.partial(getattr(ops, name), axis=axis, keepdims=keep, last=last)
        case.check(find, [x], x.shape[axis] - 1 - want if last else want)


@pytest.mark.parametrize(
    ("operator", "name"), [(ops.softmax, "Softmax"), (ops.log_softmax, "LogSoftmax")]
)
def test_softmax_matches_onnx_runtime_on_large_values(operator, name, cases):
    for case in cases(12):
        x = case.array(*case.integers(2, 11, case.integer(1, 4))) + case.choice(0, 1000)
        axis = case.integer(-x.ndim, x.ndim - 1)
        case.check(
            functools.partial(operator, axes=axis),
            [x],
            onnx_runtime(name, x, axis=axis),
            tolerance=1e-6,
        )


def test_layer_norm_matches_onnx_runtime(cases):
    for case in cases(12):
        x = case.array(*case.integers(5, 11, case.integer(1, 4)))
        axis = case.integer(-x.ndim, x.ndim - 1)
        scale, bias = case.array(*x.shape[axis:]), case.choice(None, case.array(*x.shape[axis:]))
        want = onnx_runtime("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.01)
        case.check(
            functools.partial(ops.layer_norm, bias=bias, axis=axis, epsilon=0.01),
            [x, scale],
            want,
            tolerance=1e-5,
        )


def test_layer_norm_keeps_its_precision_far_from_zero():
    x = np.float32([[4096, 4097, 4098, 4099]])
    Case(0).check(
        ops.layer_norm, [x], ((x - x.mean()) / np.sqrt(1.25 + 1e-5)).astype("f"), tolerance=1e-6
    )


def test_batch_norm_matches_onnx_runtime(cases):
    for case in cases(12):
        x = case.array(*case.integers(1, 9, case.integer(2, 5)))
        scale, bias, mean, variance = np.abs(case.array(4, x.shape[1]))
        want = onnx_runtime("BatchNormalization", x, scale, bias, mean, variance)
        norm = functools.partial(
            ops.batch_norm, scale=scale, bias=bias, mean=mean, variance=variance
        )
        case.check(
            norm, [x], want, tolerance=1e-6, layout=case.layout(x.ndim) if x.ndim > 2 else None
        )


BINARY = "add subtract multiply divide power maximum minimum equal less greater"


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_operators_broadcast_and_promote_as_numpy_does(name, cases):
    ours, theirs = getattr(ops, name), getattr(np, name)
    for case in cases(8, compiled=1):
        shape = case.integers(1, 9, 4)
        a, b = (
            np.ceil(np.abs(case.array(*broadcastable(case, shape))) * 2).astype("f") for _ in "ab"
        )
        a, b = np.asarray(a), np.asarray(b, case.choice("float32", "int8", "float64"))
        tolerance = 1e-6 if name == "power" else 0
        case.check(ours, [a, b], theirs(a, b), tolerance=tolerance)
        case.compiled = False
        case.check(functools.partial(ours, 3), [a], theirs(3, a), tolerance=tolerance)


def test_where_and_cast():
    case = Case(0)
    mask, x = case.array(3, 1, 5) > 0, case.array(2, 3, 4, 5) * 9
    case.check(lambda c, a: ops.where(c, a, -1.5), [mask, x], np.where(mask, x, -1.5))
    case.check(functools.partial(ops.cast, dtype="int16"), [x], x.astype("int16"))


@pytest.mark.parametrize(
    ("name", "theirs", "attributes"),
    [
        ("negative", "Neg", {}),
        ("silu", None, {}),
        ("leaky_relu", "LeakyRelu", {"alpha": 0.3}),
        ("elu", "Elu", {"alpha": 1.5}),
        ("gelu", "Gelu", {"approximate": "tanh"}),
        ("hard_sigmoid", "HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("hard_swish", "HardSwish", {}),
        *(
            (x, x.title(), {})
            for x in [
                "abs",
                "exp",
                "log",
                "sqrt",
                "erf",
                "relu",
                "sigmoid",
                "tanh",
                "gelu",
                "softplus",
            ]
        ),
    ],
)
def test_functions_of_one_tensor_match_onnx_runtime(name, theirs, attributes):
    case = Case(list(name.encode()))
    x = case.array(2, 11, 3, 5) * 3
    want = (
        onnx_runtime(theirs, x, opset=20, **attributes)
        if theirs
        else x * onnx_runtime("Sigmoid", x)
    )
    case.check(functools.partial(getattr(ops, name), **attributes), [x], want, tolerance=1e-6)


def test_clip_and_prelu_match_onnx_runtime():
    case = Case(0)
    x, slope = case.array(2, 3, 4, 5), case.array(3, 1, 1)
    case.check(ops.prelu, [x, slope], onnx_runtime("PRelu", x, slope))
    case.check(
        functools.partial(ops.clip, low=-0.5, high=1),
        [x],
        onnx_runtime("Clip", x, *np.float32([-0.5, 1])),
    )
    case.check(functools.partial(ops.clip, high=0), [x], np.minimum(x, 0))


def test_softplus_and_elu_are_accurate_at_their_extremes():
    x = np.float32([-80, -20, -1e-10, 0, 1e-10, 20, 200, np.inf, -np.inf])
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(te.evaluate(ops.softplus(x)), np.logaddexp(0, x), rtol=1e-6)
        np.testing.assert_allclose(
            te.evaluate(ops.elu(x)), np.where(x < 0, np.expm1(x), x), rtol=1e-6
        )


A, B = te.placeholder((2, 3), name="A"), te.placeholder((4, 5), name="B")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.matmul(A, B),
            "matmul: the summed extent of 'B' (4, 5) is 4, expected the 3 of 'A'",
        ),
        (lambda: ops.matmul(A, np.ones((3, 2))), "the dtype of b is float64, expected float32"),
        (lambda: ops.batch_matmul(A, B), "the rank of a 'A' is 2, expected 3"),
        (
            lambda: ops.add(A, B),
            "add: the shape of 'B' is (4, 5), expected one that broadcasts with (2, 3)",
        ),
        (lambda: ops.add(1, 2), "the number of tensors among its operands is 0"),
        (lambda: ops.relu(None), "relu: 'x' is None, expected a tensor or an array"),
        (lambda: ops.reduce_sum(A, (0, -2)), "axes is (0, -2), expected each axis at most once"),
        (
            lambda: ops.layer_norm(A, np.ones((5, 2, 3), "float32")),
            "expected one that broadcasts to (2, 3)",
        ),
    ],
)
def test_arithmetic_says_what_does_not_fit(call, message):
    assert_refused(call, message)


def test_clip_takes_bounds_beyond_an_integers_range():
    x = np.arange(5, dtype="uint8")
    assert te.evaluate(te.ops.clip(x, 2, np.inf), {}).tolist() == [2, 2, 2, 3, 4]
    assert te.evaluate(te.ops.clip(x, -200, 3), {}).tolist() == [0, 1, 2, 3, 3]
    with pytest.raises(te.OperatorError, match=r"clip: low is .*expected a number or None"):
        te.ops.clip(x, np.zeros(5))


def test_attributes_may_be_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x = np.ones((1, 1, 4, 6), "float32")
    assert te.ops.max_pool(x, torch.tensor([2, 3])).shape == (1, 1, 3, 4)
