"""Symbolic sizes as exporters write them: related, padded, and computed through floats."""

import io
import itertools
import random
import re

import numpy as np
import onnx
import pytest

import te
import tuner
from te.arith import Var
from te.arith.equations import as_one_quotient
from tests.tuner.network.common import assert_agrees, model_of, normal, session_of
from tuner.network.model import read_model
from tuner.network.onnx.relations import Relations

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "four": [4], "rest": [-1], "far": [2**62]}


def graph(inputs, body, **initializers):
    """Its output is `y`."""
    used = {k: x for k, x in CONSTANTS.items() if re.search(rf"\b{k}\b", body)}
    model = model_of(f"({inputs}) => (float[?] y) {{ {body} }}", **used, **initializers)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def needs(model):
    return [relation.text for relation in read_model(model).profiles[0].relations]


def test_a_mask_is_as_long_as_the_past_and_the_new_tokens(tmp_path):
    model = graph(
        "float[past] a, float[seq] b, float[total] mask",
        "c = Concat<axis=0>(a, b) y = Mul(c, mask)",
    )
    tuner.compile_model(model).save(tmp_path / "engine")
    engine = tuner.load_engine(tmp_path / "engine")
    for past, seq in [(0, 5), (5, 1), (300, 2)]:
        assert_agrees(
            engine, model, {"a": normal(past), "b": normal(seq), "mask": normal(past + seq)}
        )
    message = r"Mul node .* needs total = past \+ seq, but .* total=9 \(axis 0 of 'mask'\)"
    with pytest.raises(te.ArgumentError, match=message):
        engine.run([normal(3), normal(4), normal(9)])


def test_dimensions_without_names_are_found_to_be_equal():
    body = "n = Shape<end=1>(x) to = Concat<axis=0>(n, rest) r = Reshape(m, to) y = Add(x, r)"
    assert needs(graph("float[?, ?] x, float[?, ?] m", body)) == ["m.0 = x.0", "m.1 = x.1"]


def test_many_names_for_one_size_are_learned_together(monkeypatch):
    attempts, attempt = [], Relations.attempt
    monkeypatch.setattr(Relations, "attempt", lambda self: attempts.append(self) or attempt(self))
    inputs = ", ".join(f"float[?, ?] s{n}" for n in range(20))
    body = " ".join(f"t{n + 1} = Add(t{n}, s{n})" for n in range(20))
    model = graph(f"float[a, b] t0, {inputs}", f"{body} y = Relu(t20)")
    engine = tuner.compile_model(model)
    assert len(attempts) < 8 and all("window" not in x.operators for x in engine.layers)
    feed = dict(zip((x.name for x in model.graph.input), normal(21, 2, 3), strict=True))
    assert_agrees(engine, model, feed)
    with pytest.raises(te.ArgumentError, match=r"s17\.1 = b"):
        engine.run(feed | {"s17": normal(2, 4)})


def test_a_skip_connection_needs_a_multiple_of_its_strides():
    pool = "MaxPool<kernel_shape=[2], strides=[2]>"
    model = graph(
        "float[1, 2, w] x",
        f"""a = {pool}(x) b = {pool}(a) c = Resize(b, , twice) d = Add(c, a)
        e = Resize(d, , twice) y = Concat<axis=1>(e, x)""",
        twice=np.float32([1, 1, 2]),
    )
    engine = tuner.compile_model(model)
    assert_agrees(engine, model, {"x": normal(1, 2, 12)})
    with pytest.raises(te.ArgumentError, match=r"needs w to be a multiple of 4, but .* w=10"):
        engine.run([normal(1, 2, 10)])


def test_a_table_of_positions_limits_the_length():
    body = "n = Shape(x) rows = Slice(table, zero, n) y = Add(x, rows)"
    model = graph("float[n] x", body, table=normal(77))
    assert needs(model) == ["n ≤ 77"] and list(read_model(model).profiles[0].opt.values()) == [77]


def test_only_the_bound_that_counts_is_kept():
    conv = "Conv<strides=[3]>"
    model = graph("float[1, 1, n] x", f"a = {conv}(x, w) y = {conv}(a, w)", w=normal(1, 1, 9))
    assert needs(model) == ["n ≥ 24"]


def test_what_is_padded_to_a_multiple_has_any_length():
    model = graph(
        "float[n] x",
        """n = Shape(x) r = Mod(n, four) d = Sub(four, r) more = Mod(d, four)
        pads = Concat<axis=0>(zero, more) p = Pad(x, pads) to = Concat<axis=0>(rest, four)
        rows = Reshape(p, to) s = Softmax(rows) flat = Reshape(s, rest)
        cut = Slice(flat, zero, n) y = Add(cut, x)""",
    )
    engine = tuner.compile_model(model)
    assert not needs(model)
    for n in (1, 4, 7, 30):
        assert_agrees(engine, model, {"x": normal(n)})


def test_a_central_crop_has_a_fixed_length():
    body = """n = Shape(x) spare = Sub(n, four) first = Div(spare, two) last = Add(first, four)
        y = Slice(x, first, last)"""
    model = graph("float[n] x", body)
    assert read_model(model).outputs[0].shape == (4,) and needs(model) == ["n ≥ 4"]


def test_a_product_of_divisions_that_truncate_is_a_plain_shape():
    """PyTorch writes a convolution's extent as `(n - taps) / stride + 1`."""
    model = graph(
        "float[1, 1, h, w] x",
        """s = Shape<start=2>(x) a = Sub(s, four) b = Div(a, two) c = Sub(b, one) d = Div(c, two)
        e = Add(d, one) n = ReduceProd(e) to = Concat<axis=0>(one, n)
        p = MaxPool<kernel_shape=[4, 4], strides=[2, 2]>(x)
        q = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(p) y = Reshape(q, to)""",
    )
    assert not read_model(model).steps
    assert_agrees(tuner.compile_model(model), model, {"x": normal(1, 1, 13, 22)})


def test_the_parts_of_a_roll_add_up_to_its_length():
    body = "a = Slice(x, two, far) b = Slice(x, zero, two) y = Concat<axis=0>(a, b)"
    model = read_model(graph("float[n] x", body))
    assert model.outputs[0].extents == model.inputs[0].extents


@pytest.mark.parametrize(
    "body",
    [
        """n = Shape(x) m = Shape(z) a = Cast<to=1>(n) b = Cast<to=1>(m) ratio = Div(b, a)
        y = Resize(x, , ratio)""",
        "m = Shape(z) step = Div(m, four) y = Slice(x, zero, far, zero, step)",
        """n = Size(x) m = Size(z) a = Cast<to=1>(n) b = Cast<to=1>(m) step = Reciprocal(b)
        y = Range(step, a, step)""",
    ],
    ids=["scale", "step", "range"],
)
def test_what_integers_cannot_say_is_left_to_run_time(body):
    engine = tuner.compile_model(model := graph("float[n] x, float[m] z", body))
    for n, m in [(3, 8), (41, 4), (10, 16)]:
        assert_agrees(engine, model, {"x": normal(n), "z": normal(m)})


def test_one_quotient_is_the_index_that_it_stands_for():
    n, draw = Var("n"), random.Random(0).randint
    shortened = 0
    for _ in range(300):
        a, b = (n.index * draw(-2, 2) + draw(-3, 3) for _ in "ab")
        index = a // draw(1, 4) * draw(-2, 2) + b % draw(1, 4)
        plain = as_one_quotient(index)
        assert all(plain.at({n: k}) == index.at({n: k}) for k in range(50))
        shortened += plain.nodes < index.nodes
    assert shortened > 10


def random_arithmetic(rng):
    """Steps on the two extents of `x`, which end as the bounds of a slice or as its padding."""
    lines, names, constants = ["h = Shape<end=1>(x) w = Shape<start=1>(x)"], ["h", "w"], {}

    def number(value):
        constants[name := f"c{len(constants)}"] = value
        return name

    for new in (f"v{n}" for n in range(rng.randint(1, 5))):
        a, b = rng.choice(names[-2:]), rng.choice([*names, number([rng.randint(-9, 9)])])
        factor = number(np.float32([rng.choice([0.5, 0.7, 1.5, 3, 7])]))
        steps = [
            f"{new} = {rng.choice(['Add', 'Sub', 'Min', 'Max'])}({a}, {b})",
            f"{new} = {rng.choice(['Div', 'Mod', 'Mul'])}({a}, {number([rng.choice([2, 3, -4])])})",
            f"{new}c = {rng.choice(['Less', 'Equal'])}({a}, {b}) {new} = Where({new}c, {b}, h)",
            f"""{new}f = Cast<to=1>({a}) {new}s = {rng.choice(["Mul", "Div"])}({new}f, {factor})
            {new}r = {rng.choice(["Floor", "Ceil", "Identity"])}({new}s)
            {new} = Cast<to=7>({new}r)""",
        ]
        lines.append(rng.choice(steps))
        names.append(new)
    a, b = names[-1], rng.choice(names)
    ends = [
        f"y = Slice(x, {a}, {b}, one, {number([rng.choice([1, 2, -1])])})",
        f"e = Abs({a}) p = Concat<axis=0>(zero, e, zero, one) y = Pad(x, p)",
    ]
    return graph("float[h, w] x", " ".join([*lines, rng.choice(ends)]), **constants)


@pytest.mark.parametrize("seed", [*range(30), 145, 565])
def test_random_arithmetic_on_sizes_gives_onnx_runtimes_values(seed):
    model = random_arithmetic(random.Random(seed))
    read, session = read_model(model), session_of(model)
    if read.steps:  # it is left to run time, as if it were data
        engine = tuner.compile_model(model)
    [profile], accepted = read.profiles, 0
    for shape in [*itertools.product([1, 2, 7, 10], [0, 3, 12]), (16, 128)]:
        sizes = dict(zip(profile, shape, strict=False))
        if all(relation.holds(sizes) for relation in profile.relations):
            x, accepted = normal(*shape), accepted + 1
            [got] = (
                engine.run([x]) if read.steps else te.evaluate(read.outputs, {read.inputs[0]: x})
            )
            np.testing.assert_array_equal(got, session.run(None, {"x": x})[0])
    assert accepted


@pytest.mark.filterwarnings("ignore")
def test_what_pytorch_writes_for_slice_assignments_and_pixel_unshuffle():
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def forward(self, x):
            y = torch.nn.functional.pixel_unshuffle(x, 2).clone()
            y[:, 0] = 0
            y[..., 1:] = y[..., :-1] * 2
            return y

    file, axes = io.BytesIO(), {"x": {0: "b", 2: "h", 3: "w"}}
    example = (torch.zeros(2, 1, 6, 8),)
    torch.onnx.export(Network(), example, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    engine = tuner.compile_model(model := onnx.load_from_string(file.getvalue()))
    for shape in [(1, 1, 2, 4), (3, 1, 10, 14)]:
        assert_agrees(engine, model, {"x": normal(*shape)})
    with pytest.raises(te.ArgumentError, match="h to be a multiple of 2"):
        engine.run([normal(1, 1, 3, 4)])
