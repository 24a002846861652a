"""ONNX models as people have them, and what is said of those that cannot be compiled."""

import copy
import json
import os
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

import te
import tuner
from tests.helpers import assert_same, whole_numbers
from tests.tuner.common import recorded, tune_command
from tests.tuner.network.common import assert_agrees, model_of, normal, small_network
from tests.user_operators import Blur, blurred
from tuner.network.onnx.registry import CONVERTERS
from tuner.network.onnx.schemas import OPSETS, schema_of

X = {"x": normal(2, 8, 9, 12)}


@pytest.mark.parametrize(
    ("opset", "nodes", "constants"),
    [
        (7, 'y = Upsample<mode="nearest", scales=[1.0, 1.0, 2.0, 1.0, 3.0]>(x)', {}),
        (9, 'y = Upsample<mode="linear">(x, s)', {"s": np.float32([1, 1, 2, 2, 2])}),
        (10, "y = Resize(x, s)", {"s": np.float32([1, 1, 0.6, 2, 1.7])}),
        (
            8,
            "y = MaxPool<kernel_shape=[2, 3, 2], strides=[1, 2, 2], pads=[0, 1, 1, 1, 1, 0]>(x)",
            {},
        ),
        (7, "y = AveragePool<kernel_shape=[2, 3, 2], pads=[0, 1, 1, 1, 1, 0]>(x)", {}),
        (9, "y = Softmax<axis=2>(x)", {}),
        (7, "a = Clip<min=-0.5>(x) y = Pad<pads=[0, 0, 1, 0, 2, 0, 0, 0, 1, 0], value=3.0>(a)", {}),
        (
            9,
            "a = Slice<starts=[1], ends=[-1], axes=[4]>(x) b = Unsqueeze<axes=[0]>(a) "
            "y = Squeeze<axes=[0]>(b)",
            {},
        ),
        (11, "a, b = Split<axis=2, split=[1, 3]>(x) c = ReduceMean<axes=[2]>(b) y = Sub(a, c)", {}),
        (13, "y = Slice(x, a, b, c, c)", {"a": [-99], "b": [-99], "c": [-1]}),
    ],
)
def test_old_opsets_mean_what_they_meant(opset, nodes, constants):
    text = f"(float[2, 3, 4, 5, 6] x) => (float[?, ?, ?, ?, ?] y) {{ {nodes} }}"
    model = model_of(text, opset, **constants)
    assert_agrees(tuner.compile_model(model), model, {"x": normal(2, 3, 4, 5, 6)})


@pytest.mark.parametrize(
    ("opset", "node", "outputs"),
    [
        (9, "y, a, b, c, d = BatchNormalization", "y"),
        (7, "y, a, b, c, d = BatchNormalization<momentum=0.6>", "yabcd"),
        (15, "y, a, b = BatchNormalization<training_mode=1>", "yb"),
        (9, "y = BatchNormalization", "y"),
    ],
)
def test_batch_normalization_trains_if_it_declares_the_outputs_of_training(opset, node, outputs):
    results = ", ".join(f"float[] {name}" for name in outputs)
    text = f"(float[2, 8, 9, 12] x) => ({results}) {{ {node}(x, s, t, m, v) }}"
    s, t, m = normal(3, 8)
    model = model_of(text, opset, s=s, t=t, m=m, v=s**2 + 3)
    assert_agrees(tuner.compile_model(model), model, {"x": 3 * X["x"] + 5})


def test_outputs_without_a_name_do_not_ask_for_training():
    node = onnx.helper.make_node("BatchNormalization", list("xstmv"), ["y", "", "", "", ""])
    x, ones = normal(4, 2), np.ones(2, "float32")
    [y] = tuner.onnx_backend.run_node(node, [x, ones, ones, ones, 4 * ones], opset_version=9)
    np.testing.assert_allclose(y, (x - 1) / 2 + 1, atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "element", "mask"),
    [(7, "float", "float"), (9, "float16", "float16"), (10, "float16", "bool")],
)
def test_the_mask_of_dropout_has_the_dtype_of_its_opset(opset, element, mask):
    text = f"({element}[3] x) => ({element}[3] y, {mask}[3] m) {{ y, m = Dropout(x) }}"
    x = normal(3).astype("float32" if element == "float" else element)
    y, m = tuner.compile_model(model_of(text, opset)).run([x])
    assert_same(y, x)
    assert_same(m, np.ones(3, bool if mask == "bool" else x.dtype))


def test_quantize_and_dequantize_pairs_round_as_they_say():
    text = """(float[1, 4, 6, 7] x) => (uint8[?, ?, ?, ?] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        r = DequantizeLinear<axis=0>(w, ws)
        c = Conv(d, r) p = QuantizeLinear(c, s, z)
        y = QLinearConv(p, s, z, w, ws, wz, s, z) }"""
    model = model_of(
        text,
        s=np.float32(0.125),
        z=np.uint8(120),
        w=whole_numbers(4, 4, 2, 2, dtype="int8"),
        ws=np.float32([1, 2, 4, 1]) / 64,
        wz=np.zeros(4, "int8"),
    )
    assert_agrees(tuner.compile_model(model), model, {"x": normal(1, 4, 6, 7)})


def test_shape_arithmetic_folds_to_constants_or_to_symbolic_sizes():
    text = """(float[B, T, 12] x) => (float[?, ?, ?] y) {
        s = Shape(x) b = Gather(s, zero) t = Gather(s, one) c = Gather(s, two) k = Div(c, two)
        ub = Unsqueeze(b, first) ut = Unsqueeze(t, first) uk = Unsqueeze(k, first)
        heads = Concat<axis=0>(ub, ut, open, uk) r = Reshape(x, heads)
        m = ReduceSum<keepdims=0>(r, third)
        rows = Slice(table, first, ut) steps = Range(zero, t, one) f = Cast<to=1>(steps)
        u = Unsqueeze(f, open) wanted = Concat<axis=0>(ub, open, open)
        same = Equal(wanted, open) full = Where(same, one, wanted) e = Expand(u, full)
        y = Sum(m, rows, e) }"""
    model = model_of(
        text, zero=0, one=1, two=2, first=[0], open=[-1], third=[2], table=normal(20, 6)
    )
    fixed = tuner.compile_model(model, shapes={"B": 2, "T": 5})
    assert len(fixed.layers) == 1 and "gather" not in fixed.layers[0].operators
    assert_agrees(fixed, model, {"x": normal(2, 5, 12)})


def test_sequence_lengths_may_stay_symbolic():
    text = """(float[B, T, 12] x) => (float[?, ?, ?, ?] y) {
        s = Shape(x) t = Gather(s, one) ut = Unsqueeze(t, first) front = Shape<end=2>(x)
        heads = Concat<axis=0>(front, tail) r = Reshape(x, heads) rows = Slice(table, first, ut)
        steps = Range(zero, t, one) f = Cast<to=1>(steps) u = Unsqueeze(f, last)
        wanted = Concat<axis=0>(ut, open, open) same = Equal(wanted, open)
        full = Where(same, one, wanted) e = Expand(u, full) y = Sum(r, rows, e) }"""
    constants = {"zero": 0, "one": 1, "first": [0], "open": [-1], "tail": [2, 6], "last": [1, 2]}
    model = model_of(text, **constants, table=normal(20, 2, 6))
    engine = tuner.compile_model(model, profiles=[{"B": (1, 1, 3), "T": (1, 8, 20)}])
    for shape in [(1, 1, 12), (3, 20, 12)]:
        assert_agrees(engine, model, {"x": normal(*shape)})


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Slice(x, one, far) b = Slice(x, zero, back) y = Sub(a, b)",
        "y = Slice(x, three_back, never, zero, back)",
        "n = Shape(x) m = Sub(n, one) half = Div(m, two) y = Slice(x, half, far)",
    ],
)
def test_slices_of_a_symbolic_axis_go_by_the_profile(nodes):
    numbers = {
        "zero": 0,
        "one": 1,
        "two": 2,
        "back": -1,
        "three_back": -3,
        "far": 2**63 - 1,
        "never": -(2**63),
    }
    model = model_of(
        f"(float[n] x) => (float[?] y) {{ {nodes} }}", **{k: [x] for k, x in numbers.items()}
    )
    engine = tuner.compile_model(model, profiles=[{"n": (2, 4, 8)}])
    for length in (2, 3, 8):
        assert_agrees(engine, model, {"x": normal(length)})


def test_a_models_own_functions_expand_and_its_nodes_may_be_out_of_order():
    functions = """<domain: "my", opset_import: ["": 19]>
        Leak<slope>(a) => (b) { t = LeakyRelu<alpha: float = @slope>(a) b = Mish(t) }"""
    text = "(float[7] x) => (float[7] y) { t = my.Leak<slope=0.5>(x) y = my.Leak<slope=2.0>(t) }"
    model, shuffled = model_of(text, functions=functions), model_of(text, functions=functions)
    shuffled.graph.node.reverse()
    assert_agrees(tuner.compile_model(shuffled), model, {"x": normal(7)})


@pytest.mark.parametrize(
    ("arguments", "right"),
    [("x", [-3, 1, 5]), ("x, , two", [-3, 1, 2]), ("x, two", [4, 4, 7]), ("x, two, two", [4] * 3)],
)
def test_a_functions_absent_inputs_are_absent_in_its_branches_too(arguments, right):
    functions = """<domain: "my", opset_import: ["": 19, "my": 1]>
        Outer(a, low, high) => (b) { b = my.Inner(a, low, high) }
        <domain: "my", opset_import: ["": 19]>
        Inner(a, low, high) => (b) { has = OptionalHasElement(low) b = If(has) <
            then_branch = yes () => (float[3] t) {
                l = OptionalGetElement(low) c = Clip(a, low, high) t = Add(c, l) },
            else_branch = no () => (float[3] e) { e = Clip(a, low, high) }> }"""
    text = f"(float[3] x) => (float[3] y) {{ y = my.Outer({arguments}) }}"
    engine = tuner.compile_model(model_of(text, functions=functions, two=np.float32(2)))
    assert_same(engine.run([np.float32([-3, 1, 5])])[0], np.float32(right))


def test_a_custom_node_maps_to_a_users_operator():
    model = model_of("(float[2, 5, 7, 10] x) => (float[] y) { y = my.Blur<size=2>(x) }")
    x = whole_numbers(2, 5, 7, 10)
    assert_same(tuner.compile_model(model, operators={"Blur": Blur}).run([x])[0], blurred(x, 2))
    with pytest.raises(tuner.ModelError, match=r"cannot be made from \['size'\]"):
        tuner.compile_model(model, operators={"my.Blur": lambda: Blur()})


def test_external_weights_load_from_beside_the_model_or_are_missed_by_name(tmp_path):
    (folder := tmp_path / "my mödels").mkdir()
    path = folder / "model.onnx"
    onnx.save(
        small_network(2), path, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    assert_agrees(tuner.compile_model(path), small_network(2), X, tolerance=1e-4)
    with pytest.raises(tuner.ModelError, match=r"'weights\.bin'; pass the model's path instead"):
        tuner.compile_model(path.read_bytes())
    os.truncate(folder / "weights.bin", 3000)
    with pytest.raises(
        tuner.ModelError, match=r"data of 'w2' from the external file 'weights\.bin'"
    ):
        tuner.compile_model(path)
    (folder / "weights.bin").unlink()
    with pytest.raises(
        tuner.ModelError, match=r"data of 'w1' from the external file 'weights\.bin'"
    ):
        tuner.compile_model(path)


def saved_apart(folder, location):
    """A model whose weights are in `folder/weights`, and which says that they are at `location`."""
    model = model_of("(float[3] x) => (float[3] y) { y = Mul(x, w) }", w=normal(3))
    (folder / "weights").write_bytes(b"head" + model.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset=4)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_external_weights_may_be_a_link_as_in_a_cache_of_downloads(tmp_path, link):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    (blobs / "model").write_bytes(saved_apart(blobs, "model.onnx_data"))
    link(snapshot / "model.onnx", blobs / "model")
    link(snapshot / "model.onnx_data", blobs / "weights")
    (tmp_path / "latest").symlink_to("snapshots/main")
    engine = tuner.compile_model(tmp_path / "latest/model.onnx")
    assert_same(engine.run([np.ones(3, "float32")])[0], normal(3))


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("link", "outside .*models; copy or move it into the model's folder"),
        ("../models-private/weights", "outside"),
        ("door/weights", "outside"),
        ("{}/weights", "must be relative"),
        ("loop", "symbolic links"),
        ("pipe", "not a regular file"),
    ],
)
def test_external_weights_elsewhere_are_refused(tmp_path, location, message):
    (folder := tmp_path / "models").mkdir()
    (private := tmp_path / "models-private").mkdir()
    (folder / "model.onnx").write_bytes(saved_apart(private, location.format(private)))
    (folder / "link").symlink_to(private / "weights")
    (folder / "door").symlink_to(private)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    with pytest.raises(tuner.ModelError, match=f"data of 'w' from the external file .*{message}"):
        tuner.compile_model(folder / "model.onnx")


def test_an_input_with_an_initializer_is_a_constant_until_it_is_given(tmp_path):
    text = """(float[N, 3] x, float[3, K] w, float[1] N) => (float[?, ?] y) {
        p = MatMul(x, w) y = Add(p, N) }"""
    model, x = model_of(text, w=normal(3, 2), N=normal(1)), normal(4, 3)
    engine = tuner.compile_model(edited := copy.deepcopy(model), shapes={"N": 4})
    edited.Clear()
    assert [parameter.name for parameter in engine.inputs] == ["x"]
    for others in [{"w": normal(3, 5)}, {}, {"w": -normal(3, 5)}]:
        assert_agrees(engine, model, {"x": x, **others})
    engine.save(tmp_path / "engine")
    with pytest.raises(te.ArgumentError, match=r"no input 'w'.*if shapes= or --shape names it"):
        tuner.load_engine(tmp_path / "engine").run({"x": x, "w": normal(3, 2)})
    named = tuner.compile_model(model, shapes={"x": (4, 3), "w": (3, 5)})
    assert [parameter.name for parameter in named.inputs] == ["x", "w"]
    assert_agrees(named, model, {"x": x, "w": normal(3, 5)})


def test_the_backend_takes_inputs_that_have_initializers_or_leaves_them_out():
    model = model_of("(float[3] w, float[3] x) => (float[3] y) { y = Sub(x, w) }", w=normal(3))
    prepared, x = tuner.onnx_backend.prepare(model), np.ones(3, "float32")
    for inputs, right in [([x], x - normal(3)), ([3 * x, x], -2 * x), ({"x": x, "w": x}, 0 * x)]:
        assert_same(prepared.run(inputs)[0], right)


def test_all_that_is_unsupported_is_listed_at_once_before_any_tuning(db):
    text = """(float[1, 1, 4, 4] x, string[2] words, int64[2] shape)
        => (float[] y, string[2] w2, float[] r) {
        [first] a = Det(x) [second] b = Det(a) c = my.Magic(b)
        [pool] d = MaxPool<kernel_shape=[2, 2], colour=3>(c)
        [mover] e = DepthToSpace<blocksize=2, mode="XYZ">(d)
        [narrow] y = Cast<to=17>(e) w2 = Identity(words)
        [dynamic] r = Unsqueeze(x, shape) dead = Det(x) }"""
    with pytest.raises(tuner.UnsupportedError) as caught:
        tuner.compile_model(model_of(text), seconds=100)
    assert set(str(caught.value).splitlines()[1:]) == {
        "  the dtype string: input 'words', output 'w2'",
        "  the operator Det: Det node 'first', Det node 'second'",
        "  the operator my.Magic: Magic node that computes 'c'",
        "  the attribute 'colour' of MaxPool: MaxPool node 'pool'",
        "  mode='XYZ' of DepthToSpace: DepthToSpace node 'mover'",
        "  the dtype float8e4m3fn: Cast node 'narrow'",
        "  'shape' must be known when the model is compiled, but depends on the values of the "
        "inputs ['shape']: Unsqueeze node 'dynamic'",
    }
    assert not db.exists() and not tuner.onnx_backend.is_compatible(model_of(text))
    assert tuner.onnx_backend.is_compatible(small_network())


def test_no_attribute_of_any_supported_version_is_unknown_to_its_converter():
    """Sparse and string constants aside, which have no dtype here."""
    for name, converter in CONVERTERS.items():
        schemas = (onnx.defs.get_schema(name, n) for n in OPSETS if onnx.defs.has(name, n))
        unknown = {x for schema in schemas for x in schema.attributes} - set(converter.parameters)
        assert unknown <= {"sparse_value", "value_string", "value_strings"}, name


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[p] a = Add(x, y) [q] y = Relu(a)", "a cycle: (Add node 'p'|Relu node 'q') -> "),
        ("y = Add(x, ghost)", "is 'ghost', which nothing in the model defines"),
        ("y = Relu(x) y = Neg(x)", "'y' is computed twice"),
        ("x = Relu(n) y = Neg(x)", "'x' is computed by a node, but is an input"),
        ("y = Shape(x)", "output 'y' is int64, but is declared float32"),
        ("y = Add(x)", r"has 1 inputs, expected \['A', 'B'\]"),
        ("y = Concat(x, x)", "lacks its attribute 'axis'"),
        ("y = Softmax<axis=1.5>(x)", "attribute 'axis' of .* is not of type INT"),
        ("y = Add(x, n)", "'n' is int64, expected the float32 of 'x'"),
        ("[mm] y = MatMul(x, x)", r"MatMul node 'mm': matmul: the summed extent .* is 2, expected"),
    ],
)
def test_an_invalid_graph_says_where(nodes, message):
    with pytest.raises(tuner.ModelError, match=message):
        tuner.compile_model(model_of(f"(float[2, 3] x) => (float[] y) {{ {nodes} }}", n=[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"shapes": {"image": (1, 8, 9, 12)}},
            "no input or dimension named 'image'; its inputs are x",
        ),
        ({"shapes": {"x": (1, 8, 9)}}, r"'x' is given as \(1, 8, 9\), expected \('N', 8, 9, 12\)"),
        ({"shapes": {"x": (1, 3, 9, 12)}}, "but it is fixed"),
        ({"shapes": {"N": 2, "x": (1, 8, 9, 12)}}, "but 'N' is 2 elsewhere"),
        ({"profiles": [{"N": (3, 2, 1)}]}, "0 ≤ min ≤ opt ≤ max"),
        ({"shapes": {"N": 1}, "formats": {"z": "HWC"}}, "formats= names 'z', but the inputs and"),
        ({"shapes": {"N": 1}, "formats": {"y": "HWC"}}, "for 'y': format HWC needs at least 3"),
    ],
)
def test_bad_shapes_and_formats_say_why(options, message):
    with pytest.raises(te.TilewrightError, match=message):
        tuner.compile_model(small_network(), **options)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    whole, path = small_network(2).SerializeToString(), tmp_path / "model.onnx"
    for length in [
        *range(12),
        *range(12, len(whole) - 20, 997),
        *range(len(whole) - 20, len(whole) - 9),
    ]:
        path.write_bytes(whole[:length])
        with pytest.raises(tuner.ModelError, match=r"model\.onnx .*truncated"):
            tuner.compile_model(path)


def test_the_backend_compiles_again_only_for_other_shapes_or_values_that_decide_them(monkeypatch):
    built, build = [], tuner.onnx_backend.build_engine
    monkeypatch.setattr(tuner.onnx_backend, "build_engine", lambda *x: built.append(1) or build(*x))
    text = "(float[N] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"
    prepared = tuner.onnx_backend.prepare(model_of(text))
    runs = [(6, [2, 3], 1), (6, [2, 3], 1), (6, [3, 2], 2), (8, [2, 4], 3), (6, [2, 3], 3)]
    for n, (length, shape, count) in enumerate(runs):
        x = normal(length) + n
        assert_same(prepared.run([x, np.array(shape)])["y"], x.reshape(shape))
        assert len(built) == count
    node = onnx.helper.make_node("Neg", ["a"], ["b"])
    assert_same(tuner.onnx_backend.run_node(node, [x])[0], -x)


def test_the_command_tunes_a_model_and_saves_its_engine(tmp_path, db):
    onnx.save(small_network(), path := tmp_path / "my model.onnx")
    result = tune_command(
        "run", path, "--shape", "x=2,8,9,12", "--seconds", 4, "-o", tmp_path / "e"
    )
    assert result.returncode == 0 and "TUNED" in result.stdout and recorded(db), result.stderr
    assert_agrees(engine := tuner.load_engine(tmp_path / "e"), small_network(), X, tolerance=1e-4)
    layers = json.loads(tune_command("explain", tmp_path / "e", "--json").stdout)["layers"]
    assert [x["name"] for x in layers] == [x.name for x in engine.layers]
    for words, message in [(["--shape", "x=1"], "expected"), (["--trials", 3], "takes --seconds")]:
        result = tune_command("run", path, *words)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr


def test_the_page_of_operators_is_the_codes_own():
    schemas = [x for x in onnx.defs.get_all_schemas() if not x.domain and x.name not in CONVERTERS]
    expanded = sorted(x.name for x in schemas if schema_of(x.name, "", x.since_version, None))
    lists = [
        "\n".join(textwrap.wrap(", ".join(names) + ".", 100))
        for names in (sorted(CONVERTERS), expanded)
    ]
    path = Path(__file__).parents[3] / "docs/onnx-operators.md"
    parts = path.read_text().split("<!-- generated -->\n")
    parts[1::2] = [f"{text}\n" for text in lists]
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text("<!-- generated -->\n".join(parts))
    assert path.read_text() == "<!-- generated -->\n".join(parts)


def test_an_initializer_that_decides_a_shape_may_be_overridden_with_other_values():
    text = "(float[6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }"
    engine, x = tuner.compile_model(model_of(text, s=np.int64([2, 3]))), normal(6)
    for shape in ([3, 2], [1, 6], [3, 2]):
        assert np.array_equal(engine.run({"x": x, "s": np.int64(shape)})[0], x.reshape(shape))
    assert engine.run({"x": x})[0].shape == (2, 3)
