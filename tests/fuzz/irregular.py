"""Cases of scatters and of ragged rows."""

import te
from te.lang import dtypes
from te.lang.irregular import irregularity
from tests.fuzz import programs, steps
from tests.fuzz.runner import Case

INDICES = ("int64", "int32", "uint8", "int16")
argmax = te.comm_reducer(
    lambda x, y: (te.if_then_else(y[1] > x[1], y[0], x[0]), te.max(x[1], y[1])),
    lambda a, b: (te.const(-1, a), te.min_value(b)),
)
xor = te.comm_reducer(lambda x, y: x ^ y, lambda dtype: te.const(0, dtype))


def draw_program(rng, may_call_python=True):
    draft = programs.Draft(rng, may_call_python)
    dtype = rng.choice(("float32", "float32", "int32", "int64", "uint8", "float64", "float16"))
    result = rng.choice((_scatter, _scatter, _ragged))(draft, dtype)
    results = list(result) if isinstance(result, tuple) else [result]
    follower = rng.choice([None, None, programs.transpose, programs.reduction])
    later = follower(draft, results[0]) if follower and results[0].ndim else None
    later = results if later is None else later
    draft.tensors += [None, *([later] if isinstance(later, te.Tensor) else later)]
    return programs.finished(draft)


def _values(draft, shape, dtype):
    X = draft.input(shape, dtype)
    return draft.compute(shape, lambda *i: X[i] + X[i]) if draft.rng.random() < 0.3 else X


def _scatter(draft, dtype):
    rng, count = draft.rng, (*draft.sizes, draft.extent())[0]
    rows, width = max(draft.extent(), 1), (*draft.sizes[1:], max(draft.extent(20), 1))[0]
    V, Keep = _values(draft, (count, width), dtype), draft.input((count,), "bool")
    base = _values(draft, (rows, width + 2), dtype)
    Row = draft.input((count,), rng.choice(INDICES), (0, rows))
    Each = draft.input((count, width), rng.choice(INDICES), (0, rows))
    Column, Shift = draft.input((count,), "int32", (0, 2)), draft.input((), "int64", (0, 3))
    place = rng.choice(
        [
            lambda k, j: (Row[k], j),
            lambda k, j: (Row[k], j + 1),
            lambda k, j: (Each[k, j], j),
            lambda k, j: (Row[k], Column[k] + j),
            lambda k, j: (Row[k], Shift[()] + j),
            lambda k, j: (k % rows, width - j),
            lambda k, j: (rows - 1, j),
            lambda k, j: (Each[k, j], 1),
        ]
    )
    keep = rng.choice([None, None, lambda k, j: Keep[k], lambda k, j: (k + j) % 3 > 0])
    reducers = [None, None, te.sum, te.sum, te.max, te.min] + [xor] * (dtype in dtypes.INTEGERS)
    reducer = rng.choice(reducers)

    def update(k, j):
        return place(k, j), V[k, j], *([keep(k, j)] if keep else [])

    result = te.scatter(base, (count, width), update, reducer, draft.name("H"))
    draft.inexact.add(result.op)
    return result


def _ragged(draft, dtype):
    rng, rows = draft.rng, (*draft.sizes, draft.extent())[0]
    count, width = rng.choice((1, 7, 16, 37, 70)), rng.choice((1, 3, 16, 19))
    Starts = draft.input((rows + 1,), rng.choice(INDICES), (0, count + 1))
    V, X = _values(draft, (count,), dtype), draft.input((5, width), dtype)
    Columns = draft.input((count,), "int32", (0, 5))
    bounds = rng.choice(
        [
            lambda i: (Starts[i], Starts[i + 1]),
            lambda i: (0, Starts[i].astype("int64") - 1),
            lambda i: (Starts[0], count),
            lambda i: (i % 2, Starts[i]),
        ]
    )
    reducer = rng.choice((te.sum, te.sum, te.max, argmax))
    mask = rng.choice([lambda k: None, lambda k: None, lambda k: k % 2 == 0, lambda k: V[k] > 0])
    is_gathered, has_taps = rng.random() < 0.6, rng.choice((0, 0, 1, -1))

    def element(i, j):
        k, r = te.reduce_axis(bounds(i), "k"), te.reduce_axis((0, 2), "r")
        term = V[k] * X[Columns[k] if is_gathered else r if has_taps else 0, j]
        axes = [k, r][::has_taps] if has_taps else [k]
        return reducer((k, term) if reducer is argmax else term, axes, where=mask(k))

    return draft.compute((rows, width), element, rounds=reducer is te.sum)


def share_updates(pick):
    """Blocks divide a scatter's updates, of which each may have enough for a shared copy."""
    state, stage = pick.stage(lambda x: irregularity(x.op))
    axis = pick.free_loop(state, lambda x: x.is_reduction)
    outer, inner = stage.split(axis, pick.rng.choice((1, 3, 8, 64)))
    yield
    stage.bind(outer, te.thread_axis(f"blockIdx.{pick.rng.choice('xyz')}"))
    if pick.rng.random() < 0.7:
        yield
        stage.bind(inner, te.thread_axis(f"threadIdx.{pick.rng.choice('xyz')}"))


class IrregularCase(Case):
    draw_program = staticmethod(draw_program)

    def steps(self):
        usual = {x: y for x, y in super().steps().items() if x is not steps.tensorize}
        return usual | ({share_updates: (30, 10)} if self.on_gpu else {})

    def takes_the_tuners(self):
        return self.rng.random() < 0.35
