"""Gradients of random programs, against finite differences along a random direction."""

import random
from unittest import mock

import numpy as np

import te
import tuner
from te.lang import dtypes
from te.lang.expr import Op, nodes
from te.lang.shapes import concrete_shape
from te.lang.tensor import input_placeholders, operations
from tests.fuzz import irregular, programs, scans

KINDS = {"plain": programs, "scans": scans, "irregular": irregular}
STEP = 1e-6


class SmoothDraft(programs.Draft):
    """Its floats are float64, and no two are equal unless the formula makes them so."""

    def dtype(self):
        return "float64"

    def input(self, shape, dtype, limits=None):
        return super().input(shape, "float64" if dtype in dtypes.FLOATS else dtype, limits)

    def array(self, shape, dtype, limits=None):
        if dtype in dtypes.FLOATS:
            return np.asarray(self.data.uniform(-2, 2, shape))
        return super().array(shape, dtype, limits)


def draw(kind, seed):
    """Float outputs, the sizes, and an array for each input.

    None if differences would mean nothing: floats are narrowed, taken as bits, or infinite.
    """
    with mock.patch.object(programs, "Draft", SmoothDraft):
        program = KINDS[kind].draw_program(random.Random(seed), False)
    outputs, (sizes, arrays) = (
        [x for x in program.outputs if x.dtype == "float64"],
        program.calls[0],
    )
    ops = operations(x.op for x in outputs)
    parts = nodes(x for op in ops if isinstance(op, te.ComputeOp) for x in op.body)
    narrow = set(dtypes.FLOATS) - {"float64"}
    if not outputs or any(x.dtype in narrow or getattr(x, "op", 0) is Op.VIEW for x in parts):
        return None
    inside = {x for op in ops if isinstance(op, te.ScanOp) for x in op.cell}
    computed = [x for op in ops if op.input_tensors and op not in inside for x in op.outputs]
    is_finite = all(np.isfinite(x).all() for x in evaluated(computed, arrays))
    return (outputs, sizes, arrays) if is_finite else None


def evaluated(tensors, arrays):
    """With all the inputs, so that a ruler gives any size that the others do not."""
    used = input_placeholders(operations(x.op for x in tensors))
    rulers = [x for x in arrays if x.name.startswith("ruler") and x not in used]
    measures = [te.compute(x.shape, lambda i, x=x: x[i]) for x in rulers]
    given = {x: arrays[x] for x in (*used, *rulers)}
    with np.errstate(all="ignore"):
        return te.evaluate([*tensors, *measures], given)[: len(tensors)]


def checked_gradients(outputs, sizes, arrays, seed):
    """The gradients for all float inputs, and the arrays with those of the heads."""
    rng, inputs = np.random.default_rng(seed), [x for x in arrays if x.dtype == "float64"]
    heads = [te.placeholder(x.shape, x.dtype, f"d{x.name}") for x in outputs]
    gradients = te.gradient(outputs, inputs, heads)
    weights = [rng.standard_normal(concrete_shape(x.extents, sizes)) for x in outputs]
    arrays = arrays | dict(zip(heads, weights, strict=True))
    direction = {x: rng.standard_normal(concrete_shape(x.extents, sizes)) for x in inputs}

    def loss(step):
        moved = arrays | {x: arrays[x] + step * direction[x] for x in inputs}
        pairs = zip(evaluated(outputs, moved), weights, strict=True)
        return np.concatenate([np.ravel(x * y) for x, y in pairs])

    pairs = zip(evaluated(gradients, arrays), direction.values(), strict=True)
    slope = sum(np.sum(x * y) for x, y in pairs)
    # One of the steps may cross a kink.
    changes = ((loss(x) - loss(-x)) / (2 * x) for x in (STEP, STEP / 30))
    assert any(abs(slope - x.sum()) <= 1e-5 * (1 + np.abs(x).sum()) for x in changes), seed
    return gradients, arrays


def check_kernel(gradients, arrays, target="llvm"):
    used = input_placeholders(operations(x.op for x in gradients))
    rulers = [x for x in arrays if x.name.startswith("ruler") and x not in used]
    outputs = [*gradients, *(te.compute(x.shape, lambda i, x=x: x[i]) for x in rulers)]
    results = tuner.build([*used, *rulers, *outputs], target)(*(arrays[x] for x in used + rulers))
    results = results if len(outputs) > 1 else [results]
    for got, want in zip(results, evaluated(gradients, arrays), strict=False):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9)
