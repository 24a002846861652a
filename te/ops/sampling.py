"""Reading an image at places that are data."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

from te import lang
from te.lang import Tensor, dtypes
from te.ops.base import Operand, built_in
from te.ops.checks import (
    called,
    expect,
    expect_at_least,
    expect_choice,
    expect_dtype,
    expect_extent,
    expect_rank,
)
from te.ops.formulas import clamped, tabulate

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_CUBIC = -0.75


@built_in(inputs=2)
def grid_sample(
    x: Operand,
    grid: Operand,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """An image, interpolated at the points of a grid: ONNX's GridSample, PyTorch's `grid_sample`.

    Args:
        x: A tensor or an array, `(N, C, *spatial)`, with one to three spatial axes.
        grid: Floats, `(N, *points, len(spatial))`, with as many axes of points as `x` has spatial
            ones. A point's coordinates list the last axis first, as in `(x, y)`. The image lies
            between -1 and 1.
        mode: `"linear"`, `"nearest"` or `"cubic"`. PyTorch's `"bilinear"` and `"bicubic"` do too.
        padding_mode: What lies outside the image: `"zeros"`, `"border"` or `"reflection"`.
        align_corners: Whether -1 and 1 are the centres of the outermost pixels, not their edges.

    Returns:
        A tensor of `(N, C, *points)`, in the dtype of `x`. Integers are truncated and saturated.

    Raises:
        OperatorError: The shapes do not fit, or a mode is unknown.

    Examples:
        >>> row, points = np.array([[[10.0, 20.0]]]), np.array([[[0.0], [0.5], [1.0]]])
        >>> te.evaluate(te.ops.grid_sample(row, points)).tolist()
        [[[15.0, 20.0, 10.0]]]
    """
    expect_choice("mode", mode, [*_TAPS, "bilinear", "bicubic"])
    expect_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    expect_rank("input", x, 3, 5)
    expect_rank("grid", grid, x.ndim, x.ndim)
    expect_dtype("grid", grid)
    expect_extent(f"the batch of {called('grid', grid)}", grid.shape[0], x.shape[0])
    expect_extent(f"the last extent of {called('grid', grid)}", grid.shape[-1], x.ndim - 2)
    for extent in x.shape[2:]:
        expect_at_least(f"a spatial extent of {called('input', x)}", extent, 1)
    taps, extents = _TAPS[mode.removeprefix("bi")], x.shape[2:]
    expect(x.dtype != "bool" or taps == 1, "mode", repr(mode), "'nearest', for bools")
    real = "float64" if "float64" in (x.dtype, grid.dtype) else "float32"
    working = real if x.dtype in dtypes.FLOATS else "float64"

    def taps_along(axis: int, point: Any) -> list[tuple[Any, Any, Any]]:
        """The index of each, whether that is inside the image, and its weight."""
        length = (lang.const(0, "int64") + extents[axis]).astype(real)
        unit = grid(*point, len(extents) - 1 - axis).astype(real) + 1
        place = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        if padding_mode == "border":  # nothing changes further out, and infinities have no fraction
            place = lang.clip(place, -2, length + 1)
        whole = lang.round(place) if taps == 1 else lang.floor(place)
        result = []
        for offset, weight in enumerate(_weights(place - whole, taps), -(taps == 4)):
            at = whole + offset
            if padding_mode == "reflection":
                at = _reflected(at, length, align_corners)
            index = clamped(at.astype("int32"), extents[axis])
            result.append((index, lang.all(at >= 0, at < length), weight))
        return result

    def element(n: Any, c: Any, *i: Any) -> Any:
        terms = []
        for corner in itertools.product(*(taps_along(k, (n, *i)) for k in range(len(extents)))):
            indices, inside, weights = zip(*corner, strict=True)
            term = x(n, c, *indices)
            if taps > 1:
                term = term.astype(working) * math.prod(weights[1:], start=weights[0])
            if padding_mode == "zeros":
                term = lang.if_then_else(lang.all(*inside), term, lang.const(0, term.dtype))
            terms.append(term)
        return functools.reduce(operator.add, terms).astype(x.dtype)

    return tabulate([*x.shape[:2], *grid.shape[1:-1]], element, "grid_sample")


def _weights(fraction: Any, taps: int) -> list[Any]:
    """The cubic ones are those of Keys's convolution, from the pixel before."""
    if taps < 4:
        return [1 - fraction, fraction] if taps == 2 else [1]
    rest = 1 - fraction
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (fraction, rest)]
    return [_CUBIC * fraction * rest * rest, *near, _CUBIC * rest * fraction * fraction]


def _reflected(index: Any, length: Any, align_corners: bool) -> Any:
    """A whole float, mirrored about the outermost pixels' centres or edges until it is inside."""
    period = lang.max(2 * length - 2, 1) if align_corners else 2 * length
    within = index - lang.floor(index / period) * period
    return lang.min(within, period - within - (0 if align_corners else 1))
