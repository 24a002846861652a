"""Operators as a user writes them, with nothing but the public interface."""

import numpy as np

import te


class Blur(te.Operator):
    """The sum of each square of `size` pixels: all at once, or rows and then columns."""

    def __init__(self, size=3, log=None):
        self.size = size
        self._log = [] if log is None else log

    def formula(self, x):
        u, v = te.reduce_axis((0, self.size)), te.reduce_axis((0, self.size))
        shape = (*x.shape[:2], *(n - self.size + 1 for n in x.shape[2:]))
        return te.compute(shape, lambda n, c, h, w: te.sum(x[n, c, h + u, w + v], axis=[u, v]), "Y")

    def separable(self, x):
        k, shape = te.reduce_axis((0, self.size)), self.output_shapes(x)[0]
        rows = te.compute((*x.shape[:3], shape[3]), lambda n, c, h, w: te.sum(x[n, c, h, w + k], k))
        return te.compute(shape, lambda n, c, h, w: te.sum(rows[n, c, h + k, w], k), "Y")

    def supports_format_combination(self, pos, in_out, num_inputs):
        self._log.append(("supports", pos, [x.format for x in in_out], num_inputs))
        return in_out[pos].format in ("LINEAR", "HWC") and in_out[pos].format == in_out[0].format

    def configure(self, inputs, outputs):
        self._log.append(("configure", inputs, outputs))
        self._axes = (1, 2) if inputs[0].format == "HWC" else (2, 3)

    def tactics(self, inputs, outputs):
        self._log.append(("tactics", inputs[0].format))
        return [
            te.Tactic(1, "square", formula=self.formula),
            te.Tactic(7, "separable", formula=self.separable),
        ]

    def workspace_size(self, inputs, outputs, tactic):
        self._log.append(("workspace", inputs[0].format, tactic))
        return 0

    def metadata(self):
        return f"{self.size} by {self.size}"


class NumpyBlur(Blur):
    """External kernels only. The second keeps the sums of rows in its workspace."""

    def __init__(self, size=3, identity="a", offered=(1, 2)):
        super().__init__(size)
        self.identity, self.offered = identity, offered

    def tactics(self, inputs, outputs):
        kernels = {1: self.by_windows, 2: self.in_two_passes}
        return [te.Tactic(n, kernel=kernels[n]) for n in self.offered]

    def workspace_size(self, inputs, outputs, tactic):
        return 0 if tactic == 1 else 4 * np.prod(inputs[0].max)

    def cache_id(self):
        return self.identity and f"{self.identity} {self.size}"

    def by_windows(self, inputs, outputs, workspace):
        return self._windows(inputs[0], self._axes).sum(axis=(-1, -2))

    def in_two_passes(self, inputs, outputs, workspace):
        windows = self._windows(inputs[0], self._axes[1:])
        rows = np.ndarray(windows.shape[:-1], "float32", workspace)
        windows.sum(axis=-1, out=rows)
        self._windows(rows, self._axes[:1]).sum(axis=-1, out=outputs[0])

    def _windows(self, x, axes):
        return np.lib.stride_tricks.sliding_window_view(x, [self.size] * len(axes), axes)


def blurred(x, size=3):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3)).sum(axis=(-1, -2))


def declare(operator, batch=2):
    x = te.placeholder((batch, 5, 7, 10), name="X")
    return [x, operator(x)]
