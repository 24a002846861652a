"""How little is known of each candidate, given which have been tried.

Trees give no error bars, so these are those of a Gaussian process on the same features (Rasmussen
and Williams, "Gaussian Processes for Machine Learning", 2006). A candidate's uncertainty starts at
1, and falls with each trial whose features are like its own:

                          after (rows 6, block 64)    and (rows 4, block 64)
    rows 6, block 128     0.3                         0.3
    rows 4, block 128     0.7                         0.3

It does not depend on how the trials turned out. So a candidate counts as tried as soon as it is
chosen, and the rest of its batch goes elsewhere (Desautels, Krause and Burdick, "Parallelizing
Exploration-Exploitation Tradeoffs in Gaussian Process Bandit Optimization", JMLR 2014).
"""

from __future__ import annotations

import numpy as np

from te.lang.dtypes import Array

# The variance of a measurement, as a share of that of a candidate of which nothing is known.
_NOISE = 0.02


class Uncertainty:
    """Of the `candidates`, after the `tried`. Both are rows of features, in like units.

    Each trial adds a row to a Cholesky factor of the covariance.
    """

    def __init__(self, candidates: Array, tried: Array) -> None:
        self._count = len(candidates)
        self._features = np.concatenate([candidates, tried], dtype=np.float32)
        self._variances = np.ones(len(self._features))
        self._factor = np.zeros((0, len(self._features)))
        for n in range(self._count, len(self._features)):
            self.count_as_tried(n)

    @property
    def deviations(self) -> Array:
        return np.sqrt(np.maximum(self._variances[: self._count], 0))

    def count_as_tried(self, n: int) -> None:
        likeness = np.exp(-np.abs(self._features - self._features[n]).mean(axis=1))
        # Not with `@`, whose threads would still be spinning while a candidate is timed.
        explained = np.einsum("i,ij->j", self._factor[:, n], self._factor)
        row = (likeness - explained) / np.sqrt(self._variances[n] + _NOISE)
        self._factor = np.vstack([self._factor, row])
        self._variances -= row**2
