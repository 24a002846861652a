import numpy as np
import pytest

import schedules
import targets
import te
from tests.helpers import assert_same, whole_numbers


def padded(x, width):
    return np.pad(x, [(0, 0), (0, -x.shape[1] % width), (0, 0), (0, 0)])


def blocked(x, width):
    return np.moveaxis(padded(x, width).reshape(len(x), -1, width, *x.shape[2:]), 2, -1)


# Each layout's steps, and the same rearrangement in NumPy.
LAYOUTS = {
    "blocked twice": (["NCHW->NCHW4c", "NCHW4c->NCHW2c"], lambda x: blocked(padded(x, 4), 2)),
    "linear": (["LINEAR"], lambda x: x),
    "named": (["NCHW->NHWC"], lambda x: np.moveaxis(x, 1, -1)),
    "named blocks": (["NCHW->NCHW4c"], lambda x: blocked(x, 4)),
    "HWC": (["HWC"], lambda x: np.moveaxis(x, 1, -1)),
    "HWC8": (["HWC8"], lambda x: np.moveaxis(padded(x, 8), 1, -1)),
    "CHW32": (["CHW32"], lambda x: blocked(x, 32)),
    "merged": ([lambda n, c, h, w: [n, c, h * 5 + w]], lambda x: x.reshape(2, -1, 15)),
    "reversed": ([lambda n, c, h, w: [n, c, h, 4 - w]], lambda x: x[..., ::-1]),
    "gaps": (
        [lambda n, c, h, w: [n, c, h, 2 * w]],
        lambda x: np.stack([x, np.zeros_like(x)], -1).reshape(2, -1, 3, 10)[..., :9],
    ),
}


def scheduled(steps, channels):
    A = te.placeholder((2, channels, 3, 5), name="A")
    W = te.constant(whole_numbers(2, 7, 3, 5))
    B = te.compute(A.shape, lambda n, c, h, w: A[n, c, h, w] + W[n, c % 7, h, w], name="B")
    C = te.compute(A.shape, lambda n, c, h, w: B[n, c, 2 - h, w] + 1, name="C")
    s = schedules.create_schedule(C)
    for tensor, step in ((x, step) for x in (A, W, B, C) for step in steps):
        s[tensor].transform_layout(step)
    s[C].vectorize(s[C].leaf_iter_vars[-1])
    return targets.build(s, [A, C])


@pytest.mark.parametrize("channels", [6, te.var("channels")], ids=["static", "symbolic"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tensor_in_a_layout_gives_the_rearranged_answer(layout, channels):
    steps, arrange = LAYOUTS[layout]
    kernel, a = scheduled(steps, channels), whole_numbers(2, 6, 3, 5)
    c = (a + whole_numbers(2, 7, 3, 5)[:, :6])[:, :, ::-1] + 1
    source, result = kernel.parameters
    assert_same(source.pack(a), arrange(a))
    assert_same(result.unpack(arrange(c), c.shape), c)
    if isinstance(channels, int) or arrange(a).size == a.size or layout == "gaps":
        # The input's padding must be ignored, and the output's zeroed.
        dirty = np.where(arrange(np.ones_like(a)), arrange(a), np.nan)
        assert_same(kernel(dirty, np.full(dirty.shape, np.nan, "float32")), arrange(c))
    else:
        with pytest.raises(te.ArgumentError, match="size 'channels' does not follow"):
            kernel(arrange(a))
        with pytest.raises(te.ArgumentError, match="size 'channels' of 'C' does not follow"):
            result.unpack(arrange(c))


def test_an_output_in_blocks_of_4_can_be_moved_to_blocks_of_2():
    A, a = te.placeholder((2, 20, 3, 5)), whole_numbers(2, 20, 3, 5)
    B = te.compute(A.shape, lambda *i: A[i])
    s = schedules.create_schedule(B)
    s[A].transform_layout("NCHW->NCHW4c")
    s[B].transform_layout("NCHW->NCHW4c")
    s[B].transform_layout("NCHW4c->NCHW2c")
    assert_same(targets.build(s, [A, B])(blocked(a, 4)), blocked(a, 2))


def test_a_parameter_describes_its_layout():
    kernel = scheduled(["NCHW->NCHW4c"], 6)
    source, result = kernel.parameters
    assert source.shape == result.shape == (2, 2, 3, 5, 4)
    assert result.layout == "(n, c, h, w) -> (n, c // 4, h, w, c % 4)"
    assert scheduled([], 6).parameters[0].layout == "row-major"
    with pytest.raises(te.ArgumentError, match=r"\(2, 6, 3, 5\), expected \(2, 2, 3, 5, 4\)"):
        kernel(whole_numbers(2, 6, 3, 5))
    with pytest.raises(te.ArgumentError, match=r"\(2, 5, 3, 5\), expected \(2, 6, 3, 5\)"):
        source.pack(whole_numbers(2, 5, 3, 5))
    with pytest.raises(te.ArgumentError, match=r"\(2, 5, 3, 5\), expected \(2, 6, 3, 5\)"):
        result.unpack(whole_numbers(*result.shape), (2, 5, 3, 5))
