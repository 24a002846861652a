"""Weights keep their few bits until a product reads them, however their unpacking is spelled."""

import ml_dtypes
import numpy as np
import pytest

import schedules
import targets
import te
from schedules.lower.ir import loads
from tests.helpers import assert_same, whole_numbers
from tests.tuner import test_space
from tuner.workload import Workload

TARGETS = ["llvm -threads=2", "llvm -mcpu=haswell -threads=1"]
BLOCK = 32


def f32(x):
    return x.astype("float32")


def in_fields(numbers, bits, dtype="uint8"):
    """Packed along the last axis, low bits first."""
    count = 8 * np.dtype(dtype).itemsize // bits
    fields = np.pad(numbers, [(0, 0), (0, -numbers.shape[1] % count)]).astype("uint64")
    fields = fields.reshape(len(numbers), -1, count) << np.arange(count, dtype="uint64") * bits
    return fields.sum(axis=-1).astype(dtype)


# Each takes a way to declare an array, and numbers below 16 as [n, k]. It gives the bits that a
# weight needs, the weight at `[j, c]` as a formula, and all of them as an array.


def by_shift(declare, q):
    W = declare(in_fields(q, 4))
    return 4, lambda j, c: f32((W[j, c // 2] >> c % 2 * 4 & 15) - 8), q - 8


def by_selection(declare, q):
    W = declare(in_fields(q, 4))

    def weight(j, c):
        return f32(te.if_then_else(c % 2 == 0, W[j, c // 2] % 16, W[j, c // 2] // 16)) - 8

    return 4, weight, q - 8


def signed_along_the_columns(declare, q):
    W = declare(in_fields(q.T, 4).view("int8"))

    def weight(j, c):
        return f32(W[c, j // 2] << (4 - j % 2 * 4).astype("int8") >> 4)

    return 4, weight, np.where(q < 8, q, q - 16)


def in_words_with_zero_points(declare, q):
    zeros = q[:, ::BLOCK][::-1]
    W, Z = declare(in_fields(q, 4, "int32").T), declare(in_fields(zeros, 4))

    def weight(j, c):
        zero = Z[j, c // BLOCK // 2] >> c // BLOCK % 2 * 4 & 15
        return f32((W[c // 8, j] >> c % 8 * 4 & 15) - zero)

    return 4, weight, q - np.repeat(zeros, BLOCK, axis=1)[:, : q.shape[1]]


def by_stages(declare, q):
    W = declare(in_fields(q, 4))
    pairs = te.compute((*W.shape, 2), lambda j, c, half: W[j, c] >> half * 4 & 15)
    rows = te.ops.cast(te.ops.reshape(pairs, (len(q), -1)), "float32")
    return 4, lambda j, c: rows[j, c], q


def by_codebook(declare, q):
    W, Table = declare(in_fields(q, 4)), declare(table := whole_numbers(16))
    return 4, lambda j, c: Table[W[j, c // 2] >> c % 2 * 4 & 15], table[q]


def two_bits(declare, q):
    W = declare(in_fields(q % 4, 2))
    return 2, lambda j, c: f32(W[j, c // 4] >> c % 4 * 2 & 3) - 2, q % 4 - 2


def cast_from(dtype):
    def spelling(declare, q):
        W = declare((values := q * 17 - 128).astype(dtype))
        return 8 * np.dtype(dtype).itemsize, lambda j, c: f32(W[j, c]), values

    spelling.__name__ = np.dtype(dtype).name
    return spelling


SPELLINGS = [
    *(by_shift, by_selection, signed_along_the_columns, in_words_with_zero_points, by_stages),
    *(by_codebook, two_bits, *map(cast_from, ["int8", "float16", ml_dtypes.bfloat16])),
]


class Product:
    """Of whole numbers and powers of two, so that it is exact in any order."""

    def __init__(self, spelling, m, k, n, is_constant=True):
        random, self.inputs = np.random.default_rng(k), {}

        def argument(array):
            self.inputs[tensor := te.placeholder(array.shape, array.dtype.name)] = array
            return tensor

        def declare(array):
            return (te.constant if is_constant else argument)(np.ascontiguousarray(array))

        X, c = argument(x := whole_numbers(m, k)), te.reduce_axis((0, k), name="c")
        self.bits, weight, values = spelling(declare, random.integers(0, 16, (n, k)))
        S = declare(scales := random.choice([0.5, 1, -2], (n, -(-k // BLOCK))).astype("float16"))
        self.Y = te.compute(
            (m, n), lambda i, j: te.sum(X[i, c] * (weight(j, c) * S[j, c // BLOCK]), axis=c)
        )
        self.args = [*self.inputs, self.Y]
        self.expected = f32(x @ (values * np.repeat(scales, BLOCK, axis=1)[:, :k]).T)

    def check(self, schedule, target="llvm"):
        kernel = targets.build(schedule, self.args, target)
        assert_same(kernel(*self.inputs.values()), self.expected, str(schedule))
        return kernel


def space_of(args, target):
    return test_space.space_of(Workload.of(args), target=target)


def default_of(args, target):
    space = space_of(args, target)
    return space.schedule(space.promising[0])


def bytes_read(schedule, args):
    """By each call, but for its arguments."""
    program = schedules.lower(schedule, args)
    stored = [*program.precomputed, *(buffer for buffer, _ in program.constants)]
    read = {x.buffer for x in loads(program.body)}
    return sum(int(x.size) * np.dtype(x.dtype).itemsize for x in stored if x in read)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("m", "target"), [(1, TARGETS[0]), (70, TARGETS[1])])
def test_the_default_reads_only_the_bits_of_the_weights(spelling, m, target):
    k, n = 256, 384
    product = Product(spelling, m, k, n)
    kernel = product.check(schedule := default_of(product.args, target), target)
    assert bytes_read(schedule, product.args) <= k * n * (product.bits + 1) / 8
    assert kernel.workspace_bytes < 2 * k * n * (m > 1) + 1


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("is_constant", [True, False])
def test_any_schedule_of_ragged_weights_is_right(spelling, is_constant, request):
    product = Product(spelling, 19, 139, 67, is_constant)
    space = space_of(product.args, TARGETS[0])
    random = np.random.default_rng(SPELLINGS.index(spelling))
    for point in space.sample(2 * request.config.getoption("--sweep"), random):
        product.check(space.schedule(point))


def test_many_rows_share_a_panel_and_one_row_needs_none():
    for m, is_constant in [(1, True), (256, True), (256, False)]:
        text = str(default_of(Product(by_shift, m, 512, 1024, is_constant).args, TARGETS[1]))
        assert ("unpacked].compute_inline" if m == 1 else "unpacked].compute_at") in text


@pytest.mark.parametrize("spelling", [by_stages, in_words_with_zero_points, cast_from("float16")])
def test_a_table_of_which_few_rows_are_read_stays_narrow(spelling):
    bits, weight, values = spelling(
        te.constant, np.random.default_rng(0).integers(0, 16, (999, 64))
    )
    Rows, rows = te.placeholder((5,), "int32"), np.array([998, 0, 7, 7, 501], "int32")
    Y = te.ops.gather(te.compute(values.shape, weight), Rows)
    schedule = default_of([Rows, Y], TARGETS[0])
    assert bytes_read(schedule, [Rows, Y]) <= values.size * (bits + 1) / 8
    assert_same(targets.build(schedule, [Rows, Y])(rows), f32(values[rows]))


@pytest.mark.parametrize("spelling", [in_words_with_zero_points, cast_from("int8")])
def test_the_sums_of_blocks_that_are_scaled_afterwards_are_not_stored(spelling):
    m, blocks, n = 5, 9, 67
    _, weight, values = spelling(te.constant, whole_numbers(n, blocks * BLOCK, dtype="int64") % 16)
    x, scales = whole_numbers(m, blocks * BLOCK), whole_numbers(n, blocks)
    X, S = te.placeholder(x.shape), te.constant(scales)
    r, c = te.reduce_axis((0, BLOCK)), te.reduce_axis((0, blocks))
    P = te.compute(
        (m, n, blocks), lambda i, j, b: te.sum(X[i, b * BLOCK + r] * weight(j, b * BLOCK + r), r)
    )
    Y = te.compute((m, n), lambda i, j: te.sum(P[i, j, c] * S[j, c], axis=c))
    expected, space = (
        f32(x @ (values * np.repeat(scales, BLOCK, axis=1)).T),
        space_of([X, Y], "llvm"),
    )
    for point in [space.promising[0], *space.sample(2, np.random.default_rng(0))]:
        schedule = space.schedule(point)
        assert "unroll_reduction" in str(schedule)
        assert_same(targets.build(schedule, [X, Y])(x), expected)


def test_small_weights_are_widened_at_build():
    assert "cache_unpacked" not in str(default_of(Product(by_shift, 4, 64, 64).args, TARGETS[0]))


def test_the_blocks_of_a_chain_unpack_their_own_panels():
    first, second = whole_numbers(64, 1024, dtype="int8"), whole_numbers(1024, 48, dtype="int8")
    X = te.placeholder((2048, 64))
    hidden = te.ops.relu(te.ops.matmul(X, te.ops.cast(te.constant(first), "float32")))
    Y = te.ops.matmul(hidden, te.ops.cast(te.constant(np.tile(second, 2)), "float32"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuner.space.rules._MUCH_REUSE", np.inf)
        schedule = default_of([X, Y], "llvm -threads=1")
    assert str(schedule).count("cache_unpacked") == 2
    kernel, x = targets.build(schedule, [X, Y]), whole_numbers(2048, 64)
    assert kernel.workspace_bytes < 2048 * 1024
    assert_same(kernel(x), np.maximum(x @ first, 0) @ np.tile(second, 2))


def test_the_primitive_survives_its_trace_and_its_source():
    product = Product(in_words_with_zero_points, 3, 75, 5)
    s = schedules.create_schedule(product.Y)
    _, *parts = s.cache_unpacked(product.Y)
    assert [(x.shape, x.dtype) for x in parts] == [
        ((10, 5), "uint32"),
        ((3, 5), "uint8"),
        ((3, 5), "float16"),
    ]
    product.check(schedules.replay(product.Y, s.to_json()))
    exec(s.to_python(), scope := {"schedules": schedules, "te": te, product.Y.name: product.Y})
    product.check(scope["s"])


def test_a_lookup_that_may_be_out_of_bounds_is_still_checked():
    def short_codebook(declare, q):
        W, Table = declare(q.astype("uint8")), declare(whole_numbers(15))
        return 8, lambda j, c: Table[W[j, c] & 15], q

    product = Product(short_codebook, 1, 256, 128)
    with pytest.raises(te.OutOfBoundsError):
        product.check(default_of(product.args, TARGETS[0]))


def test_what_would_gain_nothing_is_refused():
    W, Row = (te.constant(whole_numbers(*x, dtype="int8")) for x in [(64, 64), (128,)])
    X, c = te.placeholder((64,), "int32"), te.reduce_axis((0, 64))
    for term in [
        lambda j: f32(X[c]) * te.exp(f32(W[j, c])),  # slower than reading its result
        lambda j: f32(X[c]) * f32(Row[j + c]),  # larger than its source
        lambda j: X[c] * W[j, c],
    ]:
        Y = te.compute((64,), lambda j, term=term: te.sum(term(j), axis=c))
        with pytest.raises(schedules.ScheduleError, match="narrower weights"):
            schedules.create_schedule(Y).cache_unpacked(Y)
