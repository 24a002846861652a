import functools
import math

import numpy as np
import pytest

import te
import tuner
from te import ops
from tests.te.ops.common import Case, assert_close, assert_refused, onnx_runtime

COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
NEAREST = {
    "round_prefer_floor": lambda x: math.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: math.floor(x + 0.5),
    "floor": math.floor,
    "ceil": math.ceil,
}


def position(mode, o, length, count, s, a, b):
    half = (o + 0.5) / s - 0.5
    return {
        "half_pixel": half,
        "half_pixel_symmetric": half + length / 2 * (1 - count / (length * s)),
        "pytorch_half_pixel": half if count > 1 else 0,
        "align_corners": o * (length - 1) / max(count - 1, 1),
        "asymmetric": o / s,
        "tf_half_pixel_for_nn": (o + 0.5) / s,
        "tf_crop_and_resize": (length - 1)
        * (a + o * (b - a) / (count - 1) if count > 1 else (a + b) / 2),
    }[mode]


def weights(x, length, s, mode, nearest_mode, antialias, exclude_outside, cubic_coefficient):
    """Of each input along an axis, for the output at coordinate `x`."""
    row = np.zeros(length)
    if mode == "nearest":
        x = round(2 * x) / 2 if abs(round(2 * x) / 2 - x) <= 1e-5 else x
        row[np.clip(NEAREST[nearest_mode](x), 0, length - 1)] = 1
        return row
    j = np.arange(math.floor(x) - 50, math.floor(x) + 50)
    t, a = np.abs(j - x) * (min(s, 1) if antialias else 1), cubic_coefficient
    cubic = np.select(
        [t <= 1, t < 2], [(a + 2) * t**3 - (a + 3) * t**2 + 1, a * (t**3 - 5 * t**2 + 8 * t - 4)]
    )
    w = np.maximum(1 - t, 0) if mode == "linear" else cubic
    w = w * ((j >= 0) & (j < length)) if exclude_outside else w
    np.add.at(row, np.clip(j, 0, length - 1), w / (w.sum() or np.nan))
    return row


def by_numpy(x, coordinates, scales=None, sizes=None, roi=None, extrapolation_value=0, **how):
    y, rank, outside = x.astype(float), x.ndim - 2, False
    for n, length in enumerate(x.shape[2:]):
        s = float(np.float32(scales[n])) if scales else sizes[n] / length
        count = int(np.float32(length) * np.float32(s)) if scales else sizes[n]
        a, b = (roi[n], roi[n + rank]) if roi else (0, 1)
        if (s, count, a, b) == (1, length, 0, 1):
            continue
        at = np.array([position(coordinates, o, length, count, s, a, b) for o in range(count)])
        beyond = ((at < -1e-9) | (at > length - 1 + 1e-9)) & bool(roi)
        matrix = np.array([weights(p, length, s, **how) for p in np.where(beyond, 0, at)])
        y = np.moveaxis(np.tensordot(y, matrix, (2 + n, 1)), -1, 2 + n)
        outside = outside | beyond.reshape(-1, *[1] * (rank - 1 - n))
    return np.where(outside, extrapolation_value, y).astype(x.dtype)


def draw(case, rank, mode, coordinates):
    x = case.array(case.integer(1, 2), case.choice(1, 3, 8), *case.integers(3, 9, rank))
    scales = [case.choice(0.4, 0.5, 0.7, 1, 1.1, 1.5, 2, 3, 10 / 3) for _ in range(rank)]
    options = case.choice({"scales": scales}, {"sizes": case.integers(1, 14, rank)})
    if coordinates == "tf_crop_and_resize":
        roi = [case.integer(-2, 3) / 8 for _ in scales] + [case.integer(5, 10) / 8 for _ in scales]
        options |= {"roi": roi, "extrapolation_value": 7.0}
    return x, options | {
        "mode": mode,
        "coordinates": coordinates,
        "nearest_mode": case.choice(*NEAREST),
        "antialias": mode != "nearest" and case.choice(False, False, True),
        "exclude_outside": mode != "nearest"
        and coordinates != "tf_half_pixel_for_nn"
        and case.choice(False, True),
        "cubic_coefficient": case.choice(-0.75, -0.5),
    }


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_matches_numpy_ties_included(mode, coordinates, cases):
    for case in cases(20, compiled=1):
        rank = case.integer(1, 3)
        x, options = draw(case, rank, mode, coordinates)
        layout = case.layout(rank + 2, blocked="roi" not in options)
        tolerance = 0 if mode == "nearest" else 1e-6
        case.check(
            functools.partial(ops.resize, **options),
            [x],
            by_numpy(x, **options),
            tolerance=tolerance,
            layout=layout,
        )


@pytest.mark.parametrize("coordinates", COORDINATES[:5])
@pytest.mark.parametrize(
    ("mode", "rank"), [("nearest", 3), ("linear", 2), ("linear", 3), ("cubic", 2)]
)
def test_resize_matches_onnx_runtime(mode, rank, coordinates, cases):
    compared = 0
    for case in cases(16, compiled=1):
        x, options = draw(case, rank, mode, coordinates)
        options["antialias"] &= rank < 3  # there it disagrees with ONNX's own reference
        options["exclude_outside"] &= mode == "cubic" or options["antialias"]
        scales, sizes = options.get("scales"), options.get("sizes")
        y = ops.resize(te.placeholder(x.shape), **options)
        axes = zip(x.shape[2:], y.shape[2:], scales or np.divide(sizes, x.shape[2:]), strict=True)
        halves = [
            2 * position(coordinates, o, n, count, s, 0, 1)
            for n, count, s in axes
            if s != 1
            for o in range(count)
        ]
        on_whole = options["nearest_mode"] in ("floor", "ceil")
        ties = [
            h for h in halves if h > 1e-4 and abs(h - round(h)) < 1e-4 and round(h) % 2 != on_whole
        ]
        if (mode == "nearest" and ties) or y.shape == x.shape:
            continue
        want = onnx_runtime(
            "Resize",
            *(
                x,
                None,
                scales and np.float32([1, 1, *scales]),
                sizes and np.int64([*x.shape[:2], *sizes]),
            ),
            mode=mode,
            coordinate_transformation_mode=coordinates,
            nearest_mode=options["nearest_mode"],
            antialias=int(options["antialias"]),
            exclude_outside=int(options["exclude_outside"]),
            cubic_coeff_a=options["cubic_coefficient"],
        )
        case.check(functools.partial(ops.resize, **options), [x], want, tolerance=1e-5)
        compared += 1
    assert compared


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample_matches_onnx_runtime_and_is_asymmetric_at_every_rank(mode, rank, cases):
    for case in cases(6, compiled=1):
        x, scales = (
            case.array(1, 2, *case.integers(2, 6, rank)),
            [case.choice(1, 2, 2.5, 4) for _ in range(rank)],
        )
        want = onnx_runtime("Upsample", x, np.float32([1, 1, *scales]), mode=mode, opset=9)
        upsample = functools.partial(ops.upsample, scales=scales, mode=mode)
        case.check(upsample, [x], want, tolerance=1e-6, layout=case.layout(rank + 2))


def test_resize_10_rounds_up_on_the_axes_that_it_shrinks():
    x, scales = Case(0).array(1, 1, 7, 5), np.float32([1, 1, 0.6, 1.7])
    resize = functools.partial(
        ops.resize, scales=scales, coordinates="asymmetric", nearest_mode="ceil_if_shrinking"
    )
    Case(0).check(resize, [x], onnx_runtime("Resize", x, scales, opset=10))


@pytest.mark.parametrize("aspect", ["not_larger", "not_smaller"])
def test_an_aspect_policy_shares_one_scale_among_the_given_axes(aspect):
    x = Case(0).array(1, 2, 5, 8)
    want = onnx_runtime(
        "Resize",
        x,
        None,
        None,
        np.int64([11, 12]),
        axes=[3, 2],
        mode="linear",
        keep_aspect_ratio_policy=aspect,
    )
    resize = functools.partial(
        ops.resize, sizes=(11, 12), axes=(3, 2), mode="linear", aspect=aspect
    )
    Case(0).check(resize, [x], want, tolerance=1e-6)


@pytest.mark.parametrize(
    ("operator", "options", "want"),
    [
        (ops.resize, {"scales": [1.5]}, [0, 0, 1, 2]),
        (ops.resize, {"sizes": [4]}, [0, 1, 1, 2]),
        (ops.upsample, {"scales": [2], "mode": "linear"}, [0, 0.5, 1, 1.5, 2, 2]),
        (
            ops.resize,
            {"scales": [1.25], "mode": "linear", "coordinates": "asymmetric"},
            [0, 0.8, 1.6],
        ),
    ],
)
def test_known_results(operator, options, want):
    Case(0).check(
        functools.partial(operator, **options),
        [np.float32([0, 1, 2])],
        np.float32(want),
        tolerance=1e-7,
    )


def test_a_size_is_a_product_in_float32():
    assert ops.resize(te.placeholder((1, 1, 10)), scales=0.7).shape == (1, 1, 7)


def test_integers_are_rounded_and_saturated():
    x = np.uint8([[[0, 0, 255, 255, 90]]])
    exact = by_numpy(
        x.astype(float),
        "half_pixel",
        [3],
        mode="cubic",
        nearest_mode=None,
        antialias=False,
        exclude_outside=False,
        cubic_coefficient=-0.75,
    )
    assert exact.min() < 0 and exact.max() > 255
    Case(0).check(
        functools.partial(ops.resize, scales=3, mode="cubic"),
        [x],
        np.clip(exact, 0, 255).round().astype("uint8"),
    )


@pytest.mark.parametrize("mode", ["nearest", "cubic"])
@pytest.mark.parametrize(
    "options", [{"scales": [2, 1.5]}, {"sizes": [5, 7], "coordinates": "align_corners"}]
)
def test_resize_takes_symbolic_sizes(options, mode):
    case, X = Case(0), te.placeholder((1, 2, te.var("h"), te.var("w")))
    kernel = tuner.build([X, ops.resize(X, mode=mode, **options)])
    for x in (case.array(1, 2, 1, 1), case.array(1, 2, 5, 3), case.array(1, 2, 12, 17)):
        assert_close(kernel(x), te.evaluate(ops.resize(x, mode=mode, **options)), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "expected either scales or sizes"),
        ({"scales": 2, "sizes": 4}, "expected either scales or sizes"),
        ({"scales": (2, 2, 2)}, "scales is (2, 2, 2), expected one for each of the axes [2, 3]"),
        ({"scales": -1}, "a scale is -1, expected finite and positive"),
        ({"sizes": 2.5}, "2.5"),
        (
            {"scales": 2, "mode": "bilinear"},
            "mode is 'bilinear', expected 'nearest', 'linear' or 'cubic'",
        ),
        (
            {"scales": 2, "coordinates": "tf_crop_and_resize", "roi": (0, 1)},
            "roi is (0, 1), expected 4",
        ),
    ],
)
def test_resize_says_what_does_not_fit(options, message):
    assert_refused(lambda: ops.resize(te.placeholder((1, 1, 4, 4)), **options), "resize: ", message)


@pytest.mark.parametrize("length", [4, te.var("length")])
def test_an_axis_that_keeps_its_length_is_left_alone(length):
    X, x = te.placeholder((1, 1, length), name="X"), np.float32([[[0, 1, 2, 3]]])
    Y = te.ops.resize(X, sizes=4, mode="linear", coordinates="tf_half_pixel_for_nn")
    assert np.array_equal(te.evaluate(Y, {X: x}), x)
