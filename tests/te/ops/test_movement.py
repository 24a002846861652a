import functools
import math

import numpy as np
import pytest

import te
import tuner
from te import ops
from tests.helpers import assert_same
from tests.te.ops.common import Case, assert_refused, onnx_runtime


def anything(case, least=1):
    shape = case.integers(least, 6, case.integer(1, 5))
    return case.array(*shape, dtype=case.choice("float32", "int8", "int64", "float16"))


def test_permute_maps_sources_to_destinations_and_transpose_is_its_inverse(cases):
    for case in cases(20):
        x = anything(case)
        order = case.random.permutation(x.ndim)
        case.check(functools.partial(ops.transpose, axes=order), [x], x.transpose(order))
        case.check(
            functools.partial(ops.permute, mapping=order), [x], x.transpose(np.argsort(order))
        )
    assert ops.permute(te.placeholder((2, 3, 4, 5)), (0, 2, 3, 1)).shape == (2, 5, 3, 4)
    assert ops.transpose(te.placeholder((2, 3, 4))).shape == (4, 3, 2)


def test_reshape_matches_numpy(cases):
    for case in cases(60, compiled=5):
        x, shape = anything(case, case.choice(0, 1, 1, 1)), []
        while case.integer(0, 3):
            left = x.size // math.prod(shape) or 6
            shape.append(case.choice(*(n for n in range(1, left + 1) if left % n == 0)))
        shape.insert(case.integer(0, len(shape)), -1)
        case.check(functools.partial(ops.reshape, shape=shape), [x], x.reshape(shape))
    Case(0).check(functools.partial(ops.reshape, shape=()), [np.float32([[5]])], np.float32(5))


def test_concat_matches_numpy(cases):
    for case in cases(20):
        first = anything(case)
        axis = case.integer(-first.ndim, first.ndim - 1)
        others = [
            first.take(case.integers(0, first.shape[axis] - 1, case.integer(0, 9)), axis)
            for _ in range(case.integer(0, 4))
        ]
        case.compiled &= all(
            part.size for part in others
        )  # an input that is not read has no format
        case.check(
            lambda *parts, axis=axis: ops.concat(parts, axis),
            [first, *others],
            np.concatenate([first, *others], axis),
        )


def test_slice_matches_numpy(cases):
    for case in cases(80, compiled=5):
        x = anything(case)
        axes = case.random.permutation(x.ndim)[: case.integer(1, x.ndim)]
        starts, ends = (
            [case.choice(None, 2**63 - 1, -(2**63), *case.integers(-7, 7, 4)) for _ in axes]
            for _ in "se"
        )
        steps, cuts = [case.choice(1, 1, 2, 3, -1, -2) for _ in axes], [slice(None)] * x.ndim
        for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
            cuts[axis] = slice(*bounds)
        case.check(
            functools.partial(ops.slice, starts=starts, ends=ends, axes=axes, steps=steps),
            [x],
            x[*cuts],
        )


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_matches_numpy(mode, cases):
    for case in cases(20):
        x = case.array(*case.integers(3, 6, case.integer(1, 4)))
        pairs = [case.integers(-1, 7, 2) for _ in x.shape]
        cropped = x[
            *(slice(-min(a, 0), n + min(b, 0)) for n, (a, b) in zip(x.shape, pairs, strict=True))
        ]
        want = np.pad(
            cropped,
            np.maximum(pairs, 0),
            mode,
            **({"constant_values": 2.5} if mode == "constant" else {}),
        )
        padding = case.choice(pairs, np.transpose(pairs).ravel())
        case.check(functools.partial(ops.pad, padding=padding, mode=mode, value=2.5), [x], want)


def test_gather_matches_numpy(cases):
    for case in cases(20):
        x = case.array(*case.integers(1, 6, case.integer(1, 3)))
        axis, shape = case.integer(-x.ndim, x.ndim - 1), case.integers(1, 4, case.integer(0, 2))
        indices = case.random.integers(
            -x.shape[axis], x.shape[axis], shape, case.choice("int32", "int64")
        )
        case.check(functools.partial(ops.gather, axis=axis), [x, indices], x.take(indices, axis))


@pytest.mark.parametrize("index", [3, -4])
def test_a_gather_out_of_range_raises(index):
    X, I = te.placeholder((3, 2)), te.placeholder((1,), "int64")
    with pytest.raises(te.OutOfBoundsError):
        tuner.build([X, I, ops.gather(X, I)])(np.ones((3, 2), "float32"), [index])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space_matches_onnx_runtime_and_space_to_depth_undoes_it(mode, cases):
    for case in cases(10, compiled=2):
        block, layout = case.integer(1, 3), case.layout(4, blocked=False)
        x = case.array(case.integer(1, 2), case.integer(1, 9) * block**2, *case.integers(1, 5, 2))
        y = onnx_runtime("DepthToSpace", x, blocksize=block, mode=mode)
        case.check(
            functools.partial(ops.depth_to_space, block=block, mode=mode), [x], y, layout=layout
        )
        case.check(
            functools.partial(ops.space_to_depth, block=block, mode=mode), [y], x, layout=layout
        )
        if mode == "DCR":
            assert_same(onnx_runtime("SpaceToDepth", y, blocksize=block), x)


def test_rectangular_blocks_of_any_rank_move_as_their_formulas_say(cases):
    for case in cases(20):
        rank = case.integer(1, 3)
        block, lengths = case.integers(1, 3, rank), case.integers(2, 4, rank)
        batch, channels, crops = (
            case.integer(1, 3),
            case.integer(1, 9),
            [case.integers(0, 1, 2) for _ in block],
        )
        whole, layout = (
            case.array(batch, channels, *np.multiply(lengths, block)),
            case.layout(rank + 2, blocked=False),
        )
        kept = (..., *(slice(a, n - b) for n, (a, b) in zip(whole.shape[2:], crops, strict=True)))
        inner, whole[...] = whole[kept].copy(), 0
        whole[kept] = inner
        phases = [
            whole[..., *map(slice, place, [None] * rank, block)] for place in np.ndindex(*block)
        ]
        spread, deep = np.concatenate(phases), np.concatenate(phases, axis=1)
        case.check(
            functools.partial(ops.batch_to_space, block=block, crops=crops),
            [spread],
            inner,
            layout=layout,
        )
        case.check(
            functools.partial(ops.space_to_batch, block=block, padding=crops),
            [inner],
            spread,
            layout=layout,
        )
        case.check(functools.partial(ops.depth_to_space, block=block), [deep], whole, layout=layout)


@pytest.mark.parametrize(
    ("shape", "result", "start"),
    [
        ((1, 1, 1, 8), (2, 2, 2, 1), [0, 2, 4, 6, 1, 3, 5, 7]),
        ((2, 1, 1, 4), (1, 2, 2, 2), [0, 4, 1, 5, 2, 6, 3, 7]),
        ((2, 1, 1, 8), (2, 2, 2, 2), [0, 8, 2, 10]),
    ],
)
def test_permute_then_batch_to_space_is_not_a_bare_depth_to_space(shape, result, start):
    x = np.arange(math.prod(shape)).reshape(shape)
    y = te.evaluate(ops.batch_to_space(ops.permute(x, (3, 1, 2, 0)), 2, layout="NHWC"))
    assert y.shape == result and y.ravel().tolist()[: len(start)] == start
    assert_same(y, te.evaluate(ops.permute(ops.depth_to_space(x, 2, layout="NHWC"), (3, 1, 2, 0))))


def test_movement_takes_symbolic_sizes():
    n = te.var("n")
    X = te.placeholder((n, 4, 6))
    flat = ops.reshape(ops.concat([X, ops.slice(X, -2, None, steps=-1)]), (-1, 8))
    outputs = [flat, ops.pad(X, [(2, 1), (0, 0), (0, 0)], "reflect"), ops.space_to_batch(X, 2)]
    kernel = tuner.build([X, *outputs])
    for x in (Case(0).array(size, 4, 6) for size in (1, 2, 7)):
        joined, padded, spread = kernel(x)
        assert_same(joined, np.concatenate([x, x[-2::-1]]).reshape(-1, 8))
        assert_same(padded, np.pad(x, [(2, 1), (0, 0), (0, 0)], "reflect"))
        assert_same(spread, np.concatenate([x[..., ::2], x[..., 1::2]]))


X = te.placeholder((3, 6, 4, 5), name="X")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.permute(X, (0, 1, 1, 2)),
            "permute: mapping is (0, 1, 1, 2), expected each axis at most once",
        ),
        (lambda: ops.transpose(X, (0, 1)), "axes is (0, 1), expected each of the 4 axes of 'X'"),
        (lambda: ops.reshape(X, (7, -1)), "is 360, expected a multiple of 7"),
        (lambda: ops.reshape(X, (6, 6)), "is 360, expected the 36 of (6, 6)"),
        (
            lambda: ops.concat([X, np.ones((3, 6, 4, 4), "float32")]),
            "(3, 6, 4, 4), expected (3, 6, 4, 5)",
        ),
        (lambda: ops.concat([X], axis=4), "axis is 4, expected from -4 to 3 for 'X'"),
        (lambda: ops.concat([]), "the number of tensors is 0"),
        (lambda: ops.slice(X, 0, 1, steps=0), "steps is 0, expected no step of 0"),
        (lambda: ops.pad(X, -2), "an extent of 'X', once cropped, is -1"),
        (lambda: ops.gather(X, np.ones(2)), "the dtype of indices is float64"),
        (
            lambda: ops.depth_to_space(X, 2),
            "channel count of input 'X' is 6, expected a multiple of 4",
        ),
        (lambda: ops.space_to_depth(X, 2), "is 5, expected a multiple of 2"),
        (
            lambda: ops.batch_to_space(X, 2),
            "batch size of input 'X' is 3, expected a multiple of 4",
        ),
        (lambda: ops.batch_to_space(X, 1, 3), "crops is 3, expected no more than"),
    ],
)
def test_movement_says_what_does_not_fit(call, message):
    assert_refused(call, message)


def test_a_long_chain_of_views_that_do_not_cancel_is_built():
    X = Y = te.placeholder((6, 10, 7), name="X")
    x = y = np.arange(420, dtype="float32").reshape(X.shape)
    for _ in range(12):
        Y = te.ops.reshape(te.ops.transpose(Y, (2, 0, 1)), X.shape)
        y = y.transpose(2, 0, 1).reshape(X.shape)
    assert np.array_equal(tuner.build([X, Y])(x), y)
