"""Formats at the boundary of a formula that is no operator."""

import numpy as np
import pytest

import schedules
import te
import tuner
from tests.helpers import assert_same, whole_numbers


def shifted(dtype="float32"):
    X = te.placeholder((2, 5, 3, 4, 6), dtype, name="X")
    return [X, te.compute(X.shape, lambda *i: X[i] + 1, name="Y")]


def by_hand(x, spatial, width, channels_last):
    axis = x.ndim - spatial - 1
    x = np.pad(x, [(0, -n % width * (k == axis)) for k, n in enumerate(x.shape)])
    if channels_last:
        return np.moveaxis(x, axis, -1)
    return np.moveaxis(x.reshape(*x.shape[:axis], -1, width, *x.shape[axis + 1 :]), axis + 1, -1)


FORMATS = {
    **{f"CHW{width}": (2, width, False) for width in (2, 4, 8, 16, 32)},
    "HWC": (2, 1, True),
    "HWC8": (2, 8, True),
    "HWC16": (2, 16, True),
    "DHWC": (3, 1, True),
    "DHWC8": (3, 8, True),
    "CDHW32": (3, 32, False),
}


@pytest.mark.parametrize("name", FORMATS)
def test_any_dtype_takes_any_format_and_padding_is_written_as_zeros(name):
    dtype = ["float32", "int8", "float16"][len(name) % 3]
    X, Y = args = shifted(dtype)
    kernel, x = (
        tuner.build(args, formats={X: name, Y: [name]}),
        whole_numbers(*X.shape, dtype=dtype),
    )
    y = np.full(kernel.parameters[1].shape, 7, dtype)
    assert_same(kernel(by_hand(x, *FORMATS[name]), y), by_hand(x + 1, *FORMATS[name]))


@pytest.mark.parametrize("name", FORMATS)
def test_an_extern_sees_its_formats_in_kernels_and_in_the_evaluator(name):
    def check(ins, outs):
        assert_same(ins[0], by_hand(x + 1, *FORMATS[name]))
        return by_hand(x, *FORMATS["CHW4"])

    (X, Y), x = shifted(), whole_numbers(2, 5, 3, 4, 6)
    Z = te.extern(X.shape, [Y], check, formats=[name, "CHW4"])
    kernel = tuner.build([X, Z])
    assert_same(te.evaluate(Z, {X: x}), x)
    assert_same(kernel.parameters[1].unpack(kernel(x)), x)


def test_two_externs_cannot_want_one_tensor_in_two_formats():
    X, _ = shifted()
    outputs = [te.extern(X.shape, [X], print, formats=[name, "LINEAR"]) for name in ("HWC", "CHW2")]
    with pytest.raises(schedules.ScheduleError, match=r"needs 'X' in format CHW2, but .* HWC"):
        schedules.create_schedule(outputs)


def test_the_tuner_chooses_among_the_allowed_formats_and_build_finds_its_choice():
    X, Y = args = shifted()
    formats = {X: ["CHW4", "DHWC8"], Y: ["DHWC8", "HWC"]}
    kernel, x = tuner.tune(args, trials=5, formats=formats), whole_numbers(*X.shape)
    source, result = kernel.parameters
    assert source.format in formats[X] and result.format in formats[Y]
    assert_same(result.unpack(kernel(source.pack(x))), x + 1)
    assert tuner.build(args, formats=formats, require_record=True).trace == kernel.trace
    assert "other formats" in tuner.build(args).origin


def test_bad_formats_say_why():
    X, Y = args = shifted()
    row = te.placeholder((4, 4), name="row")
    for tensors, options, message in [
        (args, {"formats": {X: "NHWC"}}, "for 'X': unknown format 'NHWC'"),
        (args, {"formats": {X: []}}, "at least one"),
        (args, {"formats": {"X": "HWC"}}, "not an output or an input"),
        (args, {"formats": ["HWC"]}, "must map tensors"),
        ([row, te.ops.relu(row)], {"formats": {row: "HWC"}}, "needs at least 3 dimensions, not 2"),
        (args, {"formats": {X: "HWC"}, "fixed": schedules.create_schedule(Y)}, "hand schedule"),
        (args, {"workspace_limit": -1}, "whole number of bytes"),
    ]:
        with pytest.raises(tuner.TuningError, match=message):
            tuner.build(tensors, **options)


def test_padding_may_not_hide_a_symbolic_channel_count():
    X = te.placeholder((1, te.var("c"), 3, 4), name="X")
    Y, x = te.ops.relu(X), whole_numbers(1, 5, 3, 4)
    with pytest.raises(tuner.TuningError, match=r"'X' cannot have format CHW8: .* c is symbolic"):
        tuner.build([X, Y], formats={X: "CHW8", Y: "CHW8"})
    kernel = tuner.build([X, Y], formats={Y: "CHW8"})
    assert_same(kernel(x), by_hand(np.maximum(x, 0), *FORMATS["CHW8"]))
