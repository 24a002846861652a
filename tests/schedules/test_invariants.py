"""Totals that many elements have in common are kept once, and the answer stays the same."""

import random

import numpy as np
import pytest

import schedules
import targets
import te
from schedules.lower import ir


def _combine(left, right):
    (best, count, total), (score, one, term) = left, right
    return te.max(best, score), count + one, te.if_then_else(score > best, term, total)


# The row that has the best score, and the number of rows. The last depends on the first.
best_row = te.comm_reducer(
    _combine, lambda a, b, c: (te.const(-99, a), te.const(0, b), te.const(0, c))
)


def declared(rows, terms, columns, mask=lambda i, j, k: None):
    S, V = te.placeholder((rows, terms), name="S"), te.placeholder((terms, columns), name="V")
    k = te.reduce_axis((0, terms), name="k")

    def element(i, j):
        terms = S[i, k], te.const(1, "float32"), V[k, j]
        best, count, row = best_row(terms, axis=k, where=mask(i, j, k))
        return row * te.exp(best / (count + 99)) + count

    return [S, V, te.compute((rows, columns), element, name="Y")]


def totals_of(s, args):
    body = schedules.lower(s, args, until="assemble").body
    blocks = (x for x in ir.statements(body) if isinstance(x, ir.Block))
    return [tuple(map(int, x.shape)) for y in blocks for x in y.buffers if x.name == "Y.sum"]


@pytest.mark.parametrize(
    ("mask", "shapes"),
    [
        (lambda i, j, k: k <= i, [(50,), (50,), (50, 40)]),
        (lambda i, j, k: k <= j, [(50, 40), (40,), (50, 40)]),
    ],
)
def test_a_total_has_no_dimension_that_it_does_not_depend_on(mask, shapes):
    *_, Y = args = declared(50, 9, 40, mask)
    s = schedules.create_schedule(Y)
    s[Y].reorder(*Y.op.reduce_axis, *Y.op.axis)
    assert totals_of(s, args) == shapes


@pytest.mark.parametrize("seed", range(12))
def test_shared_totals_give_the_declared_result_in_any_loops(seed):
    rng = random.Random(seed)
    shape = rows, terms, columns = rng.choice([37, 64]), rng.choice([5, 600]), rng.choice([19, 48])
    masks = [lambda i, j, k: None, lambda i, j, k: k <= i, lambda i, j, k: k % 3 > 0]
    sizes = [te.var() if rng.random() < 0.3 else n for n in shape]
    S, V, Y = args = declared(*sizes, rng.choice(masks))
    s = schedules.create_schedule(Y)
    stage, (i, j), [k] = s[Y], Y.op.axis, Y.op.reduce_axis
    (io, ii), (jo, ji) = stage.split(i, rng.choice([1, 4, 16])), stage.split(j, rng.choice([1, 16]))
    loops = rng.sample([io, jo, ii, ji], 4)
    loops.insert(rng.choice([0, 0, 1, 2]), k)
    stage.reorder(*loops)
    if rng.random() < 0.7:
        stage.vectorize(rng.choice([ii, ji]))
    if rng.random() < 0.3:
        copy = s.cache_read(rng.choice([S, V]), "local", [Y])
        s[copy].compute_at(stage, rng.choice([k, io, jo]))
    numbers = np.random.default_rng(seed)
    scores = numbers.standard_normal((rows, terms), np.float32)
    values = numbers.standard_normal((terms, columns), np.float32)
    want = te.evaluate(Y, {S: scores, V: values})
    np.testing.assert_allclose(targets.build(s, args)(scores, values), want, rtol=1e-5, atol=1e-5)
