"""The learned cost model: XGBoost on how far the analytic estimate was from each measurement.

The trees predict log(measured / estimated), from the figures that the estimate was made of. If
candidates that spill registers took 3 ms where 2 ms was estimated, then another that spills, and is
estimated at 1 ms, is predicted to take 1.5 ms. There are two sets of trees:

    prediction = estimate × what other workloads' trials say × what this workload's trials add

The first is fitted once, on thousands of trials. The second is fitted to what that leaves over, for
each batch, so a handful of trials can overrule any number from elsewhere. Before any trial, the
prediction is the estimate.

Boosted trees as a tuner's cost model come from AutoTVM (Chen et al., "Learning to Optimize Tensor
Programs", NeurIPS 2018), which also adds a local model to a global one. Learning only a correction
needs far fewer trials than learning the time, and what is learned does not depend on the size of
the workload.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from targets import host
from te.lang.dtypes import Array
from tuner.errors import TuningError
from tuner.space.base import Estimate

_PARAMETERS = {
    "objective": "reg:squarederror",
    "max_depth": 5,
    "max_bin": 32,
    "eta": 0.15,
    # A few trials fit many features equally well. This spreads the blame over them all.
    "colsample_bynode": 0.6,
    "min_child_weight": 0,
    "base_score": 0,
    # More threads would still be spinning while the next candidate is timed.
    "nthread": 1,
    "verbosity": 0,
}
_TREES = 40
_FEWEST_TRIALS = 4
# Slower candidates than this many times the best all teach the same: stay away.
_HOPELESS = 4.0


class _Examples(NamedTuple):
    """Each has a row for each trial. The errors are logarithms, and their weighted mean is 0."""

    features: Array
    errors: Array
    weights: Array


class CostModel:
    """Predicts seconds. The correction is relative, so it carries over between workloads."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._borrowed: list[_Examples] = []
        self._global_trees: dict[int, Any] = {}  # by the number of features
        self._local_trees: Any = None
        self._offset = 0.0

    def borrow(self, estimate: Estimate, seconds: Array, weight: float = 1) -> None:
        """Learn from another workload's trials, of which at least one has succeeded."""
        examples, _ = _examples(estimate, seconds)
        self._borrowed.append(examples._replace(weights=examples.weights * weight))
        self._global_trees.clear()

    def fit(self, estimate: Estimate, seconds: Array) -> None:
        """Learn from this workload's trials so far. A failure takes infinitely long."""
        if np.isfinite(seconds).any():
            examples, self._offset = _examples(self._prior(estimate), seconds)
            self._local_trees = self._trees([examples])

    def predict(self, estimate: Estimate) -> Array:
        expected, features = self._prior(estimate)
        return np.asarray(expected * np.exp(_errors(self._local_trees, features) + self._offset))

    def _prior(self, estimate: Estimate) -> Estimate:
        """As other workloads correct it. The correction is a feature, so that it can be undone."""
        seconds, features = estimate
        if (width := features.shape[1]) not in self._global_trees:  # externs have other features
            alike = [x for x in self._borrowed if x.features.shape[1] == width]
            self._global_trees[width] = self._trees(alike)
        errors = _errors(self._global_trees[width], features)
        return Estimate(seconds * np.exp(errors), np.column_stack([errors, features]))

    def _trees(self, examples: list[_Examples]) -> Any:
        """None if there is too little to learn from."""
        if sum(len(x.errors) for x in examples) < _FEWEST_TRIALS:
            return None
        xgboost = load_xgboost()
        features, errors, weights = map(np.concatenate, zip(*examples, strict=True))
        data = xgboost.DMatrix(features, errors, weight=weights, nthread=1)
        return xgboost.train(_PARAMETERS | {"seed": self._seed}, data, _TREES)


def load_xgboost() -> Any:
    """It is imported late because it is slow to, and is needed only once there are trials."""
    try:
        with host.importing:
            import xgboost

        xgboost.DMatrix  # noqa: B018 (a half-removed package still imports)
    except (ImportError, AttributeError, OSError, ValueError) as error:
        raise TuningError(
            f"XGBoost cannot be loaded ({error}). The packages xgboost and xgboost-cpu share their "
            "files, so removing one breaks the other; reinstall xgboost-cpu with --force-reinstall"
        ) from None
    return xgboost


def _examples(estimate: Estimate, seconds: Array) -> tuple[_Examples, float]:
    """Also the mean error, which says nothing of the order. Fast candidates weigh the most."""
    (expected, features), best = estimate, seconds.min()
    # The cap must not make a candidate that was expected to be hopeless a pleasant surprise.
    capped = np.minimum(
        seconds, best * np.maximum(_HOPELESS, expected / expected[seconds.argmin()])
    )
    errors, weights = np.log(capped / expected), np.maximum((best / capped) ** 2, 0.15)
    mean = float(np.average(errors, weights=weights))
    return _Examples(features, errors - mean, weights), mean


def _errors(trees: Any, features: Array) -> Array:
    return np.asarray(trees.inplace_predict(features) if trees else np.zeros(len(features)))
