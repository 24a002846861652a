"""Branches, loops and sequences, against ONNX Runtime; and the engines that run them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import te
import tuner
from targets import TargetError
from tests.tuner.network.common import assert_agrees, model_of, normal


def ints(*values):
    return np.array(values, "int64")


@pytest.fixture(scope="module")
def greedy():
    """It appends the likeliest token to its text, until the tokens add up to a limit."""
    model = model_of(
        """(int64[n] prompt, int64 most) => (int64[?] text, float[?] scores) {
            text, scores = Loop(most, yes, prompt) <body = step (int64 i, bool on, int64[?] old)
                => (bool more, int64[?] new, float score) {
                rows = Gather(table, old)  mean = ReduceMean(rows, first)  logits = MatMul(mean, w)
                token = ArgMax<axis=1, keepdims=0>(logits)  new = Concat<axis=0>(old, token)
                score = ReduceMax<keepdims=0>(logits)  total = ReduceSum<keepdims=0>(new)
                more = Less(total, limit)
            }>
        }""",
        yes=True,
        limit=np.int64(40),
        first=ints(0),
        table=normal(7, 16),
        w=normal(16, 7),
    )
    return model, tuner.compile_model(model)


PROMPTS = [{"prompt": np.arange(n, 2 * n) % 7, "most": np.array(4 * n - 4)} for n in range(1, 9)]


def test_a_loop_grows_its_state_until_its_condition_or_its_count_ends_it(greedy):
    model, engine = greedy
    for inputs in PROMPTS:
        assert_agrees(engine, model, inputs)
    assert {len(engine.run(x)[1]) == x["most"] for x in PROMPTS[1:]} == {True, False}


def test_a_saved_loop_runs_from_several_threads(greedy, tmp_path):
    _, engine = greedy
    engine.save(tmp_path / "greedy.engine")
    loaded = tuner.load_engine(tmp_path / "greedy.engine")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(loaded.run, PROMPTS * 5))
    np.testing.assert_equal(results, list(map(engine.run, PROMPTS)) * 5)


def test_a_loop_is_explained_and_timed_but_not_exported(greedy, tmp_path):
    _, engine = greedy
    assert "matmul" in engine.explain() and engine.benchmark(PROMPTS[3], 0.01).median > 0
    assert sum(engine.layer_seconds(PROMPTS[3])) > 0 == sum(engine.layer_seconds(PROMPTS[0]))
    with pytest.raises(TargetError, match="cannot be exported"):
        engine.export(tmp_path / "libgreedy.so")


def test_a_loop_checks_its_inputs_and_never_returns_one(greedy):
    _, engine = greedy
    assert not np.shares_memory(engine.run(PROMPTS[0])[0], PROMPTS[0]["prompt"])
    with pytest.raises(te.ArgumentError, match="'prompt'"):
        engine.run(PROMPTS[0] | {"prompt": normal(3)})
    with pytest.raises(te.OutOfBoundsError):
        engine.run(PROMPTS[2] | {"prompt": ints(99)})


def test_branches_may_differ_in_shape_and_only_the_one_taken_must_fit():
    model = model_of(
        """(bool c, float[n, 4] x, float[m, 4] z) => (float[?, ?] y) {
            h = Tanh(x)
            r = If(c) <then_branch = a () => (float[?, ?] p) { p = Add(h, z) },
                       else_branch = b () => (float[?, ?] q) { q = MatMul(h, w) }>
            y = Softmax(r)
        }""",
        w=normal(4, 9),
    )
    engine = tuner.compile_model(model)
    for holds, rows in ((True, 3), (False, 5)):
        assert_agrees(
            engine, model, {"c": np.array(holds), "x": normal(3, 4), "z": normal(rows, 4)}
        )
    with pytest.raises(te.ArgumentError, match="Add node that computes 'p'"):
        engine.run({"c": np.array(True), "x": normal(3, 4), "z": normal(5, 4)})


def test_a_branch_on_a_size_is_right_on_both_sides():
    model = model_of(
        """(float[n] x) => (float[?] y) {
            n = Size(x)  c = Less(n, four)
            y = If(c) <then_branch = a () => (float[?] p) { p = Concat<axis=0>(x, x) },
                       else_branch = b () => (float[?] q) { q = Neg(x) }>
        }""",
        four=np.int64(4),
    )
    engine = tuner.compile_model(model)
    for n in (3, 4):
        assert_agrees(engine, model, {"x": normal(n)})


def test_a_scan_takes_and_gives_rows_along_any_axis_in_either_direction():
    model = model_of(
        """(float[b, 5] h0, float[b, t, 5] x) => (float[b, 5] h, float[b, 5, t] y) {
            h, y = Scan(h0, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                scan_output_axes=[-1], scan_output_directions=[1],
                body = cell (float[b, 5] old, float[b, 5] row) => (float[b, 5] new, float[b, 5] o) {
                    p = MatMul(old, w)  s = Add(p, row)  new = Tanh(s)  o = Neg(new)
                }>
        }""",
        w=normal(5, 5),
    )
    engine = tuner.compile_model(model)
    for batch, steps in ((2, 7), (1, 1)):
        assert_agrees(engine, model, {"h0": normal(batch, 5), "x": normal(batch, steps, 5)})


def test_nested_loops_and_branches_collect_a_sequence():
    model = model_of(
        """(float[n, 3] x, int64 count) => (float[?, 3] y, int64 length, float[?, 3] last) {
            none = SequenceEmpty()
            parts = Loop(count, yes, none) <body = outer (int64 i, bool on, seq(float) old)
                => (bool more, seq(float) new) {
                more = Identity(on)
                grown = Loop(i, yes, x) <body = inner (int64 j, bool go, float[?, 3] a)
                    => (bool too, float[?, 3] b) { too = Identity(go)  b = Concat<axis=0>(x, a) }>
                odd = Mod(i, two)  c = Cast<to=9>(odd)
                new = If(c) <
                    then_branch = t () => (seq(float) p) { p = Identity(old) },
                    else_branch = e () => (seq(float) q) { q = SequenceInsert(old, grown) }>
            }>
            y = ConcatFromSequence<axis=0>(parts)
            length = SequenceLength(parts)  last = SequenceAt(parts, back)
        }""",
        yes=True,
        two=np.int64(2),
        back=np.int64(-1),
    )
    engine = tuner.compile_model(model)
    for count in (1, 5):
        assert_agrees(engine, model, {"x": normal(2, 3), "count": np.array(count)})
    with pytest.raises(te.TilewrightError, match=r"empty sequence|outside a sequence of 0"):
        engine.run({"x": normal(2, 3), "count": np.array(0)})


def test_a_sequence_of_known_tensors_leaves_an_ordinary_engine(tmp_path):
    model = model_of(
        """(float[3, n] x) => (float[n, 2] y) {
            rows = SplitToSequence<keepdims=0>(x)  rest = SequenceErase(rows, one)
            y = ConcatFromSequence<axis=1, new_axis=1>(rest)
        }""",
        one=np.int64(1),
    )
    engine = tuner.compile_model(model)
    assert_agrees(engine, model, {"x": normal(3, 5)})
    assert len(engine.layers) == 1 and engine.outputs[0].shape[1] == 2


def test_what_a_body_lacks_is_reported_with_the_rest():
    model = model_of(
        """(float[2] x, int64 count) => (float[2] y, float[2] z) {
            z = my.Outer(x)
            y = Loop(count, , x) <body = b (int64 i, bool on, float[2] a) => (bool go, float[2] c) {
                go = Identity(on)  c = my.Inner(a)
            }>
        }"""
    )
    with pytest.raises(tuner.UnsupportedError, match=r"(?s)my\.Outer.*my\.Inner"):
        tuner.compile_model(model)
    del model.graph.output[1]
    assert not tuner.onnx_backend.is_compatible(model.SerializeToString())


def test_a_loop_reads_the_sequence_that_it_fills_and_one_of_symbolic_length():
    """PyTorch's `unbind` writes such a split."""
    model = model_of(
        """(float[n, 3] x) => (float[?, 3] y) {
            rows = SplitToSequence<keepdims=0>(x, one)  n = SequenceLength(rows)
            none = SequenceEmpty()
            sums = Loop(n, yes, none) <body = outer (int64 i, bool on, seq(float) old)
                => (bool more, seq(float) new) {
                more = Identity(on)  row = SequenceAt(rows, i)
                sum = Loop(i, yes, row) <body = inner (int64 j, bool go, float[3] a)
                    => (bool too, float[3] b) {
                    too = Identity(go)  earlier = SequenceAt(old, j)  b = Add(a, earlier)
                }>
                new = SequenceInsert(old, sum)
            }>
            y = ConcatFromSequence<axis=0, new_axis=1>(sums)
        }""",
        yes=True,
        one=np.int64(1),
    )
    assert_agrees(tuner.compile_model(model), model, {"x": normal(5, 3)})


def test_branches_may_name_their_results_as_the_node_does():
    """So do the decoders that Optimum merges."""
    model = model_of(
        """(bool c, float[3] x) => (float[3] y) {
            y = If(c) <then_branch = a () => (float[3] y) { y = Abs(x) },
                       else_branch = b () => (float[3] y) { y = Neg(x) }>
        }"""
    )
    assert_agrees(tuner.compile_model(model), model, {"c": np.array(False), "x": normal(3)})
