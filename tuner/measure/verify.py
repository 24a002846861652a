"""Whether a kernel's outputs are right.

The evaluator is too slow for whole outputs, so it checks one kernel at some thousands of points.
Every output after that is compared whole with that kernel's, and where the two differ by more than
is usual, the evaluator decides.

    verifier = Verifier(workload, inputs)
    verifier.trust(reference_outputs)
    verifier.poison(outputs)                 # and then a candidate fills them
    verifier.check(outputs)                  # or WrongAnswer: C[3, 7] is 1.5, expected 2.5 ± 1e-05

**Tolerances.** No fixed one would do. A sum of 1,000 terms of size 1 may cancel to 0.001, and a
correct kernel then has few right digits, while a sum that lacks a term must still be caught. So the
evaluator carries an error bound beside each value, which follows the magnitudes of the terms. This
is running error analysis (Higham, Accuracy and Stability of Numerical Algorithms, chapter 3).
Integers must match exactly. Three things adjust the bounds here:

- Through many stages they compound, until they would allow anything. They are then capped, by a
  multiple of the errors that NumPy really makes in the declared dtypes.
- An integer that is chosen by comparing inexact floats, as in an argmin of distances, may have no
  bound at all. It may then differ at a few points only: a multiple of those where NumPy's does.
- Another algorithm, such as Winograd's, spreads errors between neighbours. It is allowed some more
  ulps of the largest output.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from schedules.lower.nest.runs import LONGEST_RUN
from targets.parameter import Storage
from te.evaluator import Reference
from te.evaluator.arithmetic import distance
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.tensor import Tensor, operations
from tuner.workload import Workload

_POINTS, _FEWEST_POINTS, _MOST_TERMS = 2048, 64, 1 << 23
_ROWS_PER_REDUCTION = 4
_DISPUTED_POINTS = 128
_LEEWAY = 6
# Near ties that NumPy happens to decide as float64 does: so many, and this share of the points.
_TIES, _SHARE_OF_TIES = 2, 0.005
# Of the largest output. Winograd F(4×4, 3×3) is off by about 50.
_ALGORITHM_ULPS = 256
_CHUNK = 1 << 16


class WrongAnswer(Exception):
    pass


class _Sample(NamedTuple):
    """What the evaluator expects at some points of an output.

    The other fields apply where the bounds say too little. The `typical` one is then lowered to
    the `ceiling`, and there are limits on the median error and on how many integers may differ.
    """

    offsets: Array
    values: Array
    bounds: Array
    ceiling: float = math.inf
    typical: float = math.inf
    overflows: bool = False  # if so, what is unknown may really be anything
    median_limit: float = math.inf
    most_differing: float = math.inf

    def lowered(self, bounds: Array) -> Array:
        """A bound that is above the typical one, as near a jump in the formula, stays above."""
        if self.ceiling == math.inf:
            return bounds
        with np.errstate(invalid="ignore"):
            capped = np.minimum(bounds, self.ceiling * np.fmax(bounds / self.typical, 1))
        return np.where(self.overflows & (bounds == np.inf), np.inf, capped)


class Verifier:
    def __init__(
        self, workload: Workload, inputs: Mapping[Tensor, Array], longest_run: int = LONGEST_RUN
    ) -> None:
        self._workload = workload
        reference = partial(Reference, workload.outputs, inputs, sizes=workload.sizes)
        self._reference = reference(longest_run=longest_run)
        self._as_declared = partial(reference, as_declared=True)
        self._storages = _storages(workload)
        self._trusted: list[Array] = []

    @property
    def is_mostly_nan(self) -> bool:
        """Inputs outside a function's domain leave little to compare."""
        return any(2 * np.isnan(x.values).sum() > x.values.size for x in self._samples)

    @property
    def is_saturated(self) -> bool:
        """So do inputs that drive a whole output to one value, or to infinity."""
        return any(
            np.isinf(values).all() or (values.size > 1 and (values == values[0]).all())
            for values in (x.values for x in self._samples)
        )

    @property
    def has_overflowed(self) -> bool:
        """Whether trusted outputs are not finite, at points where NumPy overflows too."""
        for tensor, storage, trusted in zip(
            self._workload.outputs, self._storages, self._trusted, strict=True
        ):
            if tensor.dtype in dtypes.FLOATS and not (finite := np.isfinite(trusted)).all():
                lost, declared = np.flatnonzero(~finite), self._as_declared()
                offsets = storage.logical(lost[:: math.ceil(lost.size / _FEWEST_POINTS)])
                values, _ = declared.at(tensor, offsets[offsets >= 0])
                if declared.has_overflowed and not np.isfinite(values).all():
                    return True
        return False

    def for_layouts(self, workload: Workload) -> Verifier:
        """A verifier of the same outputs, as another workload stores them."""
        verifier = copy.copy(self)
        verifier._storages = _storages(workload)
        parts = zip(self._trusted, self._storages, verifier._storages, strict=False)
        verifier._trusted = [
            new.parameter.pack(old.parameter.unpack(x, old.shape)) for x, old, new in parts
        ]
        return verifier

    def trust(self, outputs: Sequence[Array]) -> None:
        """Take these as the outputs to compare with. They still have to pass `check`."""
        self._trusted = [output.copy() for output in outputs]

    def poison(self, outputs: Sequence[Array]) -> None:
        """With every bit inverted, an element that is never written is far from right."""
        for output, trusted in zip(outputs, self._trusted, strict=True):
            if output.dtype == np.bool_:
                np.logical_not(trusted, out=output)
            else:
                np.invert(_bits(trusted), out=_bits(output))

    def check(self, outputs: Sequence[Array], is_other_algorithm: bool = False) -> None:
        """Another algorithm rounds in other places, and spreads errors between neighbours."""
        for n, tensor in enumerate(self._workload.outputs):
            storage, sample = self._storages[n], self._samples[n]
            offsets, values = sample.offsets, sample.values
            tolerances = sample.lowered(sample.bounds)
            got, trusted = outputs[n].reshape(-1), self._trusted[n].reshape(-1)
            if _bits(got)[storage.padding].any():
                raise WrongAnswer(f"the padding of '{tensor.name}' is not zero")
            slack = _algorithmic_slack(tensor, values) if is_other_algorithm else 0
            found = got[storage.stored(offsets)]
            self._compare(tensor, found, offsets, values, tolerances + slack)
            _check_overall(tensor, found, sample)
            inexact = tolerances[(tolerances > 0) & np.isfinite(tolerances)]
            usual = 0.0
            if inexact.size and tensor.dtype in dtypes.FLOATS:
                usual = float(np.median(inexact))
            if (disputed := _most_different(got, trusted, usual + slack)).size:
                offsets = storage.logical(disputed)
                values, bounds = self._reference.at(tensor, offsets)
                tolerances = sample.lowered(bounds)
                self._compare(tensor, got[disputed], offsets, values, tolerances + slack)

    def _compare(
        self, tensor: Tensor, found: Array, offsets: Array, values: Array, tolerances: Array
    ) -> None:
        if (wrong := np.flatnonzero(distance(found, values) > tolerances)).size:
            n = wrong[0]
            index = ", ".join(map(str, np.unravel_index(offsets[n], self._workload.shape(tensor))))
            raise WrongAnswer(
                f"{tensor.name}[{index}] is {found[n]}, expected {values[n]} ± {tolerances[n]:.2g}"
            )

    @cached_property
    def _samples(self) -> list[_Sample]:
        samples = []
        for tensor in self._workload.outputs:
            offsets = self._offsets(tensor)
            sample = _Sample(offsets, *self._reference.at(tensor, offsets))
            limited = self._with_ceiling if tensor.dtype in dtypes.FLOATS else self._with_few_ties
            samples.append(limited(tensor, sample))
        return samples

    def _with_ceiling(self, tensor: Tensor, sample: _Sample) -> _Sample:
        """Bounds compound from stage to stage, until in a deep network they allow anything.

        If the typical one has grown that far, go by the errors that NumPy really makes instead.
        """
        if not (finite := np.isfinite(sample.values)).any():
            return sample
        # A float64 result is no better than the float32 sums behind it.
        used = {x.dtype for op in operations([tensor.op]) for x in op.outputs} & {*dtypes.FLOATS}
        precision = max(np.finfo(dtypes.accumulator(dtype)).eps for dtype in used)
        ceiling = _LEEWAY * math.sqrt(precision) * float(np.abs(sample.values[finite]).mean())
        if (typical := float(np.median(sample.bounds[finite]))) > ceiling:
            declared = self._as_declared()
            errors = distance(declared.at(tensor, sample.offsets)[0], sample.values)
            overflows = declared.has_overflowed and bool(np.isinf(errors).any())
            # Where small errors grow fast, a few are large in any kernel, but most are not.
            limit = max(ceiling, _LEEWAY * float(np.quantile(np.nan_to_num(errors), 0.75)))
            sample = sample._replace(median_limit=limit, overflows=overflows)
            ceiling = max(ceiling, _LEEWAY * errors.max(initial=0, where=errors < np.inf))
            if typical > ceiling > 0:
                return sample._replace(ceiling=ceiling, typical=typical)
        return sample

    def _with_few_ties(self, tensor: Tensor, sample: _Sample) -> _Sample:
        """Rounding changes a choice only at a near tie, which is rare unless NumPy meets many."""
        values, bounds = sample.values.astype(np.float64), sample.bounds
        if not values.size or np.median(bounds) <= np.ptp(values):
            return sample
        ties = np.count_nonzero(self._as_declared().at(tensor, sample.offsets)[0] != sample.values)
        most = _LEEWAY * ties + _TIES + _SHARE_OF_TIES * values.size
        return sample._replace(most_differing=most)

    @cached_property
    def _points(self) -> int:
        ops, sizes = self._workload.operations, self._workload.sizes
        rows = [
            math.prod(x.extent.at(sizes) for x in op.reduce_axis) for op in ops if op.reduce_axis
        ]
        # In a chain, a point takes a row of every reduction, and of a few stages around it.
        terms = sum(rows) * min(len(rows), _ROWS_PER_REDUCTION)
        return min(_POINTS, max(_FEWEST_POINTS, _MOST_TERMS // max(terms, 1)))

    def _offsets(self, tensor: Tensor) -> Array:
        """Offsets at random, but with each index at one of its ends half of the time."""
        shape, random = self._workload.shape(tensor), np.random.default_rng(0)
        if math.prod(shape) <= self._points:
            return np.arange(math.prod(shape))
        indices = random.integers(shape, size=(self._points, len(shape)))
        ends = random.integers(2, size=indices.shape) * (np.array(shape) - 1)
        chosen = np.where(
            random.random(indices.shape) < np.linspace(0, 1, self._points)[:, None], ends, indices
        )
        return np.unique(np.ravel_multi_index(tuple(chosen.T), shape))


def _check_overall(tensor: Tensor, found: Array, sample: _Sample) -> None:
    """Each point may be within its bound, and all of them together still be too far off."""
    errors = distance(found, sample.values)
    if errors.size and (median := np.median(errors)) > sample.median_limit:
        raise WrongAnswer(f"half of '{tensor.name}' is off by {median:.2g} or more")
    if (count := np.count_nonzero(errors)) > sample.most_differing:
        raise WrongAnswer(f"'{tensor.name}' differs at {count} of {errors.size} sampled points")


def _storages(workload: Workload) -> list[Storage]:
    return [Storage(x, workload.sizes) for x in workload.parameters if x.is_output]


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _algorithmic_slack(tensor: Tensor, values: Array) -> float:
    if tensor.dtype not in dtypes.FLOATS:
        return 0
    working, own = (
        float(dtypes.float_limits(x).eps) for x in (dtypes.accumulator(tensor.dtype), tensor.dtype)
    )
    largest = np.abs(values).max(initial=0, where=np.isfinite(values))
    return float((_ALGORITHM_ULPS * working + own) * largest)


def _most_different(got: Array, trusted: Array, usual: float) -> Array:
    """The offsets of the largest differences beyond the usual."""
    offsets, gaps = np.zeros(0, np.int64), np.zeros(0)
    for first in range(0, got.size, _CHUNK):
        a, b = got[first : first + _CHUNK], trusted[first : first + _CHUNK]
        with np.errstate(all="ignore"):
            close = np.abs(a - b) <= usual if usual else a == b
        if not close.all():
            where = np.flatnonzero(~close)
            gap = distance(a[where], b[where])
            offsets = np.append(offsets, first + where[gap > 0])
            gaps = np.append(gaps, gap[gap > 0])
            if gaps.size > _DISPUTED_POINTS:
                largest = np.argpartition(gaps, -_DISPUTED_POINTS)[-_DISPUTED_POINTS:]
                offsets, gaps = offsets[largest], gaps[largest]
    return offsets
