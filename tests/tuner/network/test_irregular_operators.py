"""ONNX's operators whose places are data, against ONNX Runtime."""

import io

import numpy as np
import pytest

import te
import tuner
from tests.tuner.network.common import assert_agrees, model_of, normal

ANY_BATCH = [{"N": (1, 2, 8)}]


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


def check(text, feeds, opset=19, **initializers):
    """`feeds` makes the inputs for a batch. The model has a fixed one, and then a symbolic one."""
    for name, profiles, batches in [("3", None, [3]), ("N", ANY_BATCH, [1, 5])]:
        model = model_of(text.replace("BATCH", name), opset, **initializers)
        engine = tuner.compile_model(model, profiles=profiles)
        for batch in batches:
            assert_agrees(engine, model, feeds(batch))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_take_negative_and_repeated_indices(reduction):
    # Without a reduction, ONNX Runtime's ScatterND may take repeats in any order.
    rows = np.array([[0, -1], [-1, 2], [0, 3 if reduction != "none" else 1]])
    check(
        f"""(float[BATCH, 4, 5] x, int64[3, 2] i, float[3, 5] u, int64[BATCH, 6, 3] j,
             float[BATCH, 6, 3] v) => (float[?, ?, ?] y, float[?, ?, ?] z) {{
            y = ScatterND<reduction="{reduction}">(x, i, u)
            z = ScatterElements<axis=-2, reduction="{reduction}">(x, j, v)
        }}""",
        lambda n: {
            "x": normal(n, 4, 5),
            "i": rows,
            "u": normal(3, 5),
            "j": integers(-4, 4, n, 6, 3),
            "v": normal(n, 6, 3),
        },
    )


def test_the_mean_of_integers_does_not_overflow():
    model = model_of(
        """(int64[3] x, int64[4] i, int64[4] u) => (int64[3] y) {
            y = ScatterElements<reduction="mean">(x, i, u) }""",
        29,
    )
    top = 2**63 - 1
    x, i, u = [top, -top, 7], [0, 0, 1, 1], [top, top - 4, -top, -5]
    [y] = tuner.compile_model(model).run([np.array(x), np.array(i), np.array(u)])
    assert y.tolist() == [(3 * top - 4) // 3, (-2 * top - 5) // 3, 7]


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range_is_an_error(index):
    model = model_of(
        "(float[4] x, int64[1, 1] i, float[1] u) => (float[4] y) { y = ScatterND(x, i, u) }"
    )
    with pytest.raises(te.OutOfBoundsError):
        tuner.compile_model(model).run([normal(4), np.array([[index]]), normal(1)])


@pytest.mark.parametrize("mode, last", [("linear", 5), ("circular", 20)])
def test_a_cache_is_written_from_each_sequences_own_place(mode, last):
    check(
        f"""(float[BATCH, 2, 7, 4] x, float[BATCH, 2, 3, 4] u, int64[BATCH] i) => (
                float[?, ?, ?, ?] y, float[?, ?, ?, ?] z) {{
            y = TensorScatter<mode="{mode}">(x, u, i) z = TensorScatter(x, u)
        }}""",
        lambda n: {"x": normal(n, 2, 7, 4), "u": normal(n, 2, 3, 4), "i": integers(0, last, n)},
        opset=24,
    )


def test_blocks_are_added_into_an_image():
    check(
        """(float[BATCH, 12, 20] x) => (float[?, ?, ?, ?] y) {
            y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]>(x, image, block)
        }""",
        lambda n: {"x": normal(n, 12, 20)},
        image=[6, 8],
        block=[2, 3],
    )


def test_unpooling_between_convolutions():
    check(
        """(float[BATCH, 16, 6, 8] x) => (float[?, ?, ?, ?] y) {
            a = Conv(x, w) b, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a)
            c = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(b, i) d = Relu(c) y = Conv(d, w)
        }""",
        lambda n: {"x": normal(n, 16, 6, 8)},
        w=normal(16, 16, 1, 1),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pytorchs_slice_assignments(is_dynamic):
    torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")

    class Assignments(torch.nn.Module):
        def forward(self, x):
            x = x + 1
            x[:, 0] = 0
            x[:, 1:3, ::2] = 2 * x[:, 2:4, 1::2]
            x[..., -1] += 1
            return x.softmax(-1)

    file, axes = io.BytesIO(), {"x": {0: "N"}} if is_dynamic else None
    example = (torch.zeros(3, 4, 6),)
    torch.onnx.export(
        Assignments(), example, file, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    model = onnx.load_from_string(file.getvalue())
    engine = tuner.compile_model(model, profiles=ANY_BATCH if is_dynamic else None)
    assert_agrees(engine, model, {"x": normal(5 if is_dynamic else 3, 4, 6)})


def test_top_k_breaks_ties_by_index():
    check(
        """(float[BATCH, 9, 2] x) => (float[?, ?, ?] y, int64[?, ?, ?] i, int64[?, ?, ?] j) {
            y, i = TopK<axis=1>(x, k) z, j = TopK<axis=-2, largest=0>(x, k)
        }""",
        lambda n: {"x": normal(n, 9, 2).round()},
        k=[4],
    )


@pytest.mark.parametrize(
    "attributes",
    [
        "spatial_scale=0.5",
        'sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"',
        'mode="max"',
    ],
)
def test_regions_may_be_empty_or_lie_outside_the_image(attributes):
    boxes = np.array(
        [[1, 2, 7.5, 6], [-4, -3, 3, 2.2], [3, 3, 3, 3], [-190, -90, 225, 119], [0.2, 1, 0.7, 1.4]],
        "f",
    )
    check(
        f"""(float[2, 3, 7, 9] x, float[BATCH, 4] r, int64[BATCH] i) => (float[?, ?, ?, ?] y) {{
            y = RoiAlign<output_height=2, output_width=3, {attributes}>(x, r, i)
        }}""",
        lambda n: {"x": normal(2, 3, 7, 9), "r": boxes[:n], "i": np.arange(n) % 2},
    )


def test_an_image_is_warped_by_a_computed_flow():
    check(
        """(float[BATCH, 2, 5, 6] x) => (float[?, ?, ?, ?] y) {
            flow = Conv(x, w) grid = Transpose<perm=[0, 2, 3, 1]>(flow)
            y = GridSample<mode="bicubic", padding_mode="reflection">(x, grid)
        }""",
        lambda n: {"x": normal(n, 2, 5, 6)},
        w=normal(2, 2, 1, 1),
    )


def test_a_deformable_convolution_samples_between_pixels_and_outside_the_image():
    check(
        """(float[BATCH, 6, 7, 8] x, float[BATCH, 36, 4, 7] at, float[BATCH, 18, 4, 7] mask)
            => (float[?, ?, ?, ?] y) {
            y = DeformConv<group=2, offset_group=3, strides=[2, 1], dilations=[1, 2],
                           pads=[1, 0, 1, 1]>(x, w, at, b, mask)
        }""",
        lambda n: {
            "x": normal(n, 6, 7, 8),
            "at": 3 * normal(n, 36, 4, 7),
            "mask": normal(n, 18, 4, 7),
        },
        w=normal(4, 3, 3, 2),
        b=normal(4),
    )
