"""What a model repeats is converted and declared once, and still means what it says."""

import numpy as np
import pytest

import te
import tuner
from te import ops
from te.operator import operator
from te.operator.repeats import sharing_formulas
from te.ops.base import built_in
from tests.helpers import assert_same
from tests.tuner.network.common import assert_agrees, model_of, normal
from tuner.network.model import read_model


def blocks(count, rows):
    """Each spells out its shapes, as exporters do, and has weights of its own."""
    nodes = "".join(
        f"""i{n} = Constant<value_ints=[0]>()  s{n} = Shape(x{n})  r{n} = Gather(s{n}, i{n})
        rest{n} = Constant<value_ints=[2, 4]>()  heads{n} = Concat<axis=0>(r{n}, rest{n})
        p{n} = MatMul(x{n}, w{n})  h{n} = Reshape(p{n}, heads{n})  m{n} = Softmax(h{n})
        x{n + 1} = Reshape(m{n}, s{n}) """
        for n in range(count)
    )
    weights = {f"w{n}": 4 * x for n, x in enumerate(normal(count, 8, 8))}
    return model_of(f"(float[{rows}, 8] x0) => (float[?, 8] x{count}) {{ {nodes} }}", **weights)


@pytest.mark.parametrize("rows", [3, "n"])
def test_further_blocks_declare_no_formula(rows, monkeypatch):
    declared, counts = operator.declared, []
    monkeypatch.setattr(operator, "declared", lambda *x: counts.append(1) or declared(*x))
    totals = []
    for model in (blocks(3, rows), blocks(9, rows)):
        counts.clear()
        engine = tuner.compile_model(model)
        totals.append(len(counts))
        assert_agrees(engine, model, {"x0": normal(3, 8)}, 1e-4)
    assert totals[0] == totals[1] > 0


def test_shared_formulas_read_their_own_inputs():
    a, b, c = (te.placeholder((3, 3), name=x) for x in "abc")

    pairs = [(a, b), (b, a), (c, c), (a, normal(3, 3))]

    def declare():
        return [ops.softmax(ops.matmul(x, y)) for x, y in pairs]

    with sharing_formulas():
        shared = declare()
    given = dict(zip((a, b, c), normal(3, 3, 3), strict=True))
    for got, want in zip(te.evaluate(shared, given), te.evaluate(declare(), given), strict=True):
        assert_same(got, want)
    assert shared[1].operands[0].operands == (b, a)


def test_attributes_that_are_merely_equal_are_told_apart():
    x = te.placeholder((2,), "int32")
    with sharing_formulas():
        assert [ops.add(x, n).dtype for n in (1, 1.0)] == ["int32", "float64"]


@built_in(inputs=2)
def over_the_largest(x, weights):
    """It builds what it sees of a constant into its formula."""
    largest = float(weights.op.value.max())
    k = te.reduce_axis((0, 4))
    return te.compute((4,), lambda i: te.sum(x[k] * weights[k, i], axis=k) / largest)


def test_layers_whose_formulas_depend_on_their_weights_stay_apart():
    y = x = te.placeholder((4,), name="x")
    with sharing_formulas():
        for scale in (2, 8, 32):
            y = over_the_largest(y, scale * np.eye(4, dtype="float32"))
    assert_same(tuner.compile_model([x, y]).run([normal(4)])[0], normal(4))


def test_equal_nodes_are_one_unless_they_are_random():
    model = model_of("""(float[8] x) => (float[8] a, float[8] b, float[8] c, float[8] d) {
        a = Relu(x)  b = Relu(x)  c = RandomNormalLike(x)  d = RandomNormalLike(x) }""")
    first, second, *_ = read_model(model).outputs
    a, b, c, d = tuner.compile_model(model).run([normal(8)])
    assert first is second and np.array_equal(a, b) and not np.array_equal(c, d)
