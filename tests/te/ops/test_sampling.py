"""`grid_sample`, against PyTorch and NumPy."""

import numpy as np
import pytest

import te
import tuner
from te import ops
from tests.te.ops.common import Case, assert_close, assert_refused, onnx_runtime

PADDINGS = ["zeros", "border", "reflection"]


def pytorch(x, grid, mode, padding, align):
    torch = pytest.importorskip("torch")
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    tensors = map(torch.from_numpy, (x, grid))
    return torch.nn.functional.grid_sample(*tensors, name, padding, align).numpy()


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode, rank", [("nearest", 3), ("linear", 2), ("linear", 3), ("cubic", 2)])
def test_samples_agree_with_pytorch(mode, rank, padding, align):
    case = Case([rank, len(mode), len(padding), align], compiled=align == (padding == "zeros"))
    x = case.array(2, 3, *[1, 5, 4][-rank:])
    grid = 2 * case.array(2, *[2, 3, 7][-rank:], rank)
    expected = pytorch(x, grid, mode, padding, align)
    case.check(
        lambda *operands: ops.grid_sample(*operands, mode, padding, align),
        [x, grid],
        expected,
        tolerance=1e-5,
    )


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_tie_goes_to_the_even_pixel(padding):
    x = np.arange(1, 17, dtype="float32").reshape(1, 1, 4, 4)
    grid = np.stack(np.meshgrid(*[np.arange(-1, 1.1, 0.5, dtype="float32")] * 2), -1)[None]
    expected = onnx_runtime("GridSample", x, grid, mode="nearest", padding_mode=padding)
    assert_close(te.evaluate(ops.grid_sample(x, grid, "nearest", padding)), expected, 0)


def test_one_kernel_takes_any_sizes():
    n, h, w, points = map(te.var, "nhwp")
    X, Grid = te.placeholder((n, 2, h, w)), te.placeholder((n, 3, points, 2))
    kernel, case = tuner.build([X, Grid, ops.grid_sample(X, Grid, "linear", "reflection")]), Case(0)
    for batch, height, width, count in [(1, 1, 1, 1), (2, 5, 9, 21)]:
        x, grid = case.array(batch, 2, height, width), case.array(batch, 3, count, 2)
        assert_close(kernel(x, grid), pytorch(x, grid, "linear", "reflection", False), 1e-5)


@pytest.mark.parametrize("padding, expected", [("zeros", [0, 0, 0]), ("border", [1, 3, 3])])
def test_far_points_read_only_the_padding(padding, expected):
    x = np.array([[[1, 2, 3]]], "float32") * (np.inf if padding == "zeros" else 1)
    grid = np.array([[[-np.inf], [1e30], [np.inf]]], "float32")
    Case(0).check(
        lambda *operands: ops.grid_sample(*operands, padding_mode=padding),
        [x, grid],
        np.array([[expected]], "float32"),
    )


def test_what_does_not_fit_is_named():
    X, Grid = te.placeholder((2, 3, 4, 5), name="X"), te.placeholder((2, 6, 7, 3), name="G")
    assert_refused(lambda: ops.grid_sample(X, Grid), "last extent of grid 'G' is 3, expected 2")
    assert_refused(lambda: ops.grid_sample(X, te.placeholder((1, 6, 7, 2))), "batch")
    assert_refused(lambda: ops.grid_sample(X, Grid, "area"), "mode is 'area'")
