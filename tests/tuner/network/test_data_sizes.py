"""Models whose shapes depend on data, against ONNX Runtime."""

import numpy as np
import pytest

import te
import tuner
from tests.tuner.network.common import assert_agrees, model_of, normal
from tuner.records.database import Database


def ints(*values):
    return np.array(values, "int64")


def test_a_mask_selects_any_number_of_rows_from_several_tensors():
    model = model_of(
        """(float[n, 3] x, float[n] score) => (float[?, 2] y, float[?] kept, float total) {
            mask = Greater(score, zero)  where = NonZero(mask)  at = Transpose(where)
            rows = GatherND(x, at)  kept = Compress(score, mask)
            column = Unsqueeze(kept, one)  scaled = Mul(rows, column)  y = MatMul(scaled, w)
            total = ReduceSum<keepdims=0>(y)
        }""",
        zero=np.float32(0),
        one=ints(1),
        w=normal(3, 2),
    )
    engine = tuner.compile_model(model)
    for score in (normal(37), -abs(normal(5)), abs(normal(300))):
        assert_agrees(engine, model, {"x": normal(len(score), 3), "score": score})


def test_nonzero_gives_a_row_for_each_axis():
    model = model_of("(int32[a, 3, b] x) => (int64[3, ?] y) { y = NonZero(x) }")
    engine = tuner.compile_model(model)
    for shape in ((4, 3, 5), (1, 3, 1), (0, 3, 2)):
        assert_agrees(engine, model, {"x": normal(*shape).astype("int32")})


@pytest.mark.parametrize(("rows", "attributes"), [(90, "sorted=0"), ("n", "sorted=1, axis=0")])
def test_unique_gives_firsts_groups_and_counts(rows, attributes):
    model = model_of(
        f"""(int64[{rows}, 2] x)
            => (int64[] y, int64[?] firsts, int64[?] groups, int64[?] counts) {{
            y, firsts, groups, counts = Unique<{attributes}>(x)
        }}"""
    )
    assert_agrees(tuner.compile_model(model), model, {"x": (2 * normal(90, 2)).astype("int64")})


def boxes_and_scores(images, classes, count):
    """Scores have ties, and half of the boxes have their corners swapped."""
    random = np.random.default_rng(count)
    corners = random.uniform(0, 30, (images, count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(-12, 12, corners.shape)], -1)
    scores = random.integers(0, 50, (images, classes, count)) / 50
    return {"boxes": boxes.astype("float32"), "scores": scores.astype("float32")}


@pytest.mark.parametrize("threshold", ["", ", threshold"])
def test_suppression_keeps_the_same_boxes_in_the_same_order(threshold):
    model = model_of(
        f"""(float[n, k, 4] boxes, float[n, c, k] scores, int64[1] most) => (int64[?, 3] y) {{
            y = NonMaxSuppression(boxes, scores, most, overlap{threshold})
        }}""",
        overlap=np.float32([0.2]),
        threshold=np.float32([0.9]),
    )
    engine = tuner.compile_model(model)
    for sizes, most in (((2, 3, 200), 2**63 - 1), ((1, 4, 5), 2), ((1, 1, 9), 0), ((1, 2, 0), 5)):
        assert_agrees(engine, model, boxes_and_scores(*sizes) | {"most": ints(most)})


# A node, the dtype of its result, and values of `k` that are right and wrong.
FROM_VALUES = [
    ("y = Reshape(x, k)", "float", [(3, 8), (-1, 2), (0, -1)], [(5, 5), (-1, -1)]),
    ("y = Expand(row, k)", "float", [(3, 6), (2, 1), (0, 6)], [(2, 5), (-2, 6)]),
    ("y = Slice(x, first, last, one)", "float", [(1, 4), (-3, 99), (4, 2)], []),
    ("y = Slice(x, last, zero, one, first)", "float", [(-2, 5), (1, -9)], [(0, 3)]),
    ("y = Pad<mode='reflect'>(x, k, , one)", "float", [(2, 3), (0, 0)], [(-4, -4)]),
    ("y = Pad(x, k, , zero)", "float", [(2, -1), (-4, 1)], [(-3, -3)]),
    ("y = Tile(x, k)", "float", [(2, 3), (0, 1)], [(-1, 1)]),
    ("y = ConstantOfShape(k)", "float", [(2, 3), (0, 1)], [(-1, 1)]),
    ("y, at = TopK(x, first)", "float", [(2, 0), (6, 0)], [(7, 0), (-1, 0)]),
    ("y, z = Split<axis=1>(x, k)", "float", [(2, 4), (6, 0)], [(5, 5), (7, -1)]),
    (
        "a = Squeeze(first) b = Squeeze(last) y = Range(b, ten, a)",
        "int64",
        [(3, 1), (-1, 2)],
        [(0, 1)],
    ),
]


@pytest.mark.parametrize(("node", "dtype", "right", "wrong"), FROM_VALUES)
def test_a_shape_follows_the_values_of_an_input(node, dtype, right, wrong):
    model = model_of(
        f"""(float[4, 6] x, int64[2] k) => ({dtype}[] y) {{
            first, last = Split<num_outputs=2>(k)  row = ReduceMax(x, zero)
            {node.replace("'", '"')}
        }}""",
        zero=ints(0),
        one=ints(1),
        ten=np.int64(10),
    )
    engine = tuner.compile_model(model)
    for k in right:
        assert_agrees(engine, model, {"x": normal(4, 6), "k": ints(*k)})
    for k in wrong:
        with pytest.raises(te.ArgumentError, match="node that computes 'y'"):
            engine.run({"x": normal(4, 6), "k": ints(*k)})


def test_counts_that_must_be_equal_are_checked_when_they_are_known():
    model = model_of(
        """(float[n] x, bool[n] p, bool[n] q) => (float[?] y) {
            a = Compress(x, p)  b = Compress(x, q)  y = Add(a, b)
        }"""
    )
    engine, x = tuner.compile_model(model), normal(6)
    assert_agrees(engine, model, {"x": x, "p": np.arange(6) < 3, "q": np.arange(6) >= 3})
    with pytest.raises(te.ArgumentError, match=r"Add node that computes 'y'"):
        engine.run({"x": x, "p": np.arange(6) < 2, "q": np.arange(6) >= 3})


def test_a_rank_or_an_axis_cannot_depend_on_data():
    model = model_of("(float[2, 3] x, int64[1] k) => (float[] y) { y = ReduceSum(x, k) }")
    with pytest.raises(tuner.UnsupportedError, match="'k' must be known"):
        tuner.compile_model(model)


def test_a_count_that_decides_a_rank_is_taken_not_to_be_1():
    model = model_of("(float[9] x) => (int64[?] y) { at = NonZero(x)  y = Squeeze(at) }")
    engine = tuner.compile_model(model)
    assert_agrees(engine, model, {"x": normal(9).round()})
    with pytest.raises(te.ArgumentError, match="Squeeze node that computes 'y'"):
        engine.run({"x": np.eye(9, dtype="float32")[2]})


def test_a_layer_is_tuned_although_its_arrays_do_not_tell_its_sizes(db, trials_for_each_layer):
    trials_for_each_layer(1)
    model = model_of(
        """(float[a, b, 96] x) => (float[?, 512] y) {
            rows = Flatten<axis=2>(x)  all = MatMul(rows, w)  top = ArgMax<keepdims=0>(all)
            count = Slice(top, zero, one)  y = Slice(all, zero, count)
        }""",
        zero=ints(0),
        one=ints(1),
        w=normal(96, 512),
    )
    engine = tuner.compile_model(model, profiles={"a": (1, 8, 8), "b": (1, 8, 8)}, seconds=60)
    assert_agrees(engine, model, {"x": normal(3, 5, 96)}, 1e-4)
    with Database(db) as database:
        assert any(map(database.trials, database.records()))
