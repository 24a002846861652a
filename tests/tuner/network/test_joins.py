"""Concatenations and reshapes that copy nothing."""

import numpy as np
import pytest

import te
import tuner
from te import ops
from tests.helpers import assert_same, whole_numbers

N = te.var("n")


def product(x, columns, scale=1):
    return ops.matmul(x, scale * whole_numbers(8, columns))


def shared(x):
    """A part has a reader of its own, before and after the others are written."""
    a = product(x, 5)
    whole = ops.concat([a, product(ops.reshape(ops.concat([x, x], 0), (-1, 8)), 5, 2)], 0)
    return [ops.reduce_sum(whole, 0), ops.reduce_max(whole, 1), ops.reduce_min(a, 1)]


def nested(x):
    inner = ops.concat([product(x, 3), product(x, 3, 2)], 0)
    return [ops.concat([product(x, 3, 3), inner], 0), ops.reduce_max(inner, 0)]


def twice(x):
    a, b = product(x, 3), product(x, 3, 2)
    return [ops.concat([a, b], 0), ops.concat([b, a], 0)]


CASES = {
    "rows": (N, lambda x: [ops.concat([product(x, 3), product(x, 3, 2)], 0)], 0),
    "one row": (1, lambda x: [ops.concat([product(x, 3), product(x, 5)], 1)], 0),
    "shared": (N, shared, 0),
    "nested": (N, nested, 0),
    "columns": (4, lambda x: [ops.concat([product(x, 3), product(x, 5)], 1)], 1),
    "an input": (N, lambda x: [ops.concat([x, product(x, 8)], 0)], 1),
    "an output": (N, lambda x: [a := product(x, 3), ops.concat([a, product(x, 3, 2)], 0)], 1),
    "repeated": (N, lambda x: [ops.concat([product(x, 3)] * 2, 0)], 1),
    "twice": (N, twice, 1),
}


def compiled(case, target="llvm"):
    rows, outputs_of, _ = CASES[case]
    outputs = outputs_of(x := te.placeholder((rows, 8), name="x"))
    engine = tuner.compile_model([x, *outputs], target)
    for count in (7, 1) if rows is N else (rows,):
        value = whole_numbers(count, 8)
        for got, tensor in zip(engine.run([value]), outputs, strict=True):
            assert_same(got, te.evaluate(tensor, {x: value}))
    return engine


@pytest.mark.parametrize("case", CASES)
def test_parts_are_written_in_place_where_each_is_one_run_of_bytes(case):
    copies = [x for x in compiled(case).layers if x.operators == ("concat",)]
    assert len(copies) == CASES[case][2]


def test_a_gpu_copies_parts_that_would_be_unaligned(gpu):
    assert [x.operators for x in compiled("one row", gpu).layers][-1] == ("concat",)
    outputs = [product(x := te.placeholder((1, 8), name="x"), 4), product(x, 5)]
    engine, value = tuner.compile_model([y := ops.concat(outputs, 1)], gpu), whole_numbers(1, 8)
    assert len(engine.layers) == 2
    assert_same(engine.run([value])[0], te.evaluate(y, {x: value}))


def test_parts_stay_in_place_in_a_saved_engine(tmp_path):
    (engine := compiled("nested")).save(tmp_path / "engine")
    value = whole_numbers(5, 8)
    out = {engine.outputs[0].name: np.empty((15, 3), "float32")}
    got = tuner.load_engine(tmp_path / "engine").run([value], out)
    assert got[0] is out[engine.outputs[0].name]
    for a, b in zip(got, engine.run([value]), strict=True):
        assert_same(a, b)
