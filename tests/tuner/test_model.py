import numpy as np

from tuner.search.cost_model import CostModel
from tuner.search.uncertainty import Uncertainty
from tuner.space.base import Estimate


def population(count, seed, scale=1.0):
    """Analysis misses that the first feature triples the time."""
    random = np.random.default_rng(seed)
    estimate = Estimate(scale * random.uniform(1, 1.5, count), random.random((count, 4)))
    return estimate, estimate.seconds * np.where(estimate.features[:, 0] > 0.5, 3, 1)


def test_before_any_trial_the_prediction_is_the_analytic_one():
    estimate, _ = population(10, 0)
    np.testing.assert_array_equal(CostModel(0).predict(estimate), estimate.seconds)


def test_the_model_learns_what_analysis_misses():
    model = CostModel(0)
    model.fit(*population(100, 0))
    unseen, seconds = population(200, 1)
    assert np.median(np.abs(model.predict(unseen) / seconds - 1)) < 0.05


def test_another_workloads_records_rank_a_new_one():
    model = CostModel(0)
    model.borrow(*population(200, 0, scale=1000))
    model.fit(*population(0, 0))
    unseen, seconds = population(200, 1)
    assert (seconds[np.argsort(model.predict(unseen))[:50]] < 2).all()


def test_a_few_trials_overrule_many_from_another_workload():
    model, (estimate, seconds) = CostModel(0), population(2000, 0)
    model.borrow(estimate, seconds)
    own, _ = population(16, 1)
    model.fit(own, own.seconds * np.where(own.features[:, 0] > 0.5, 1, 2))
    predicted = model.predict(unseen := population(200, 2)[0])
    assert (unseen.features[np.argsort(predicted)[:20], 0] > 0.5).all()


def test_trials_that_agree_with_the_estimate_leave_it_alone():
    """Even those that are too slow for their exact times to matter."""
    random, model = np.random.default_rng(0), CostModel(0)
    estimate = Estimate(np.geomspace(1, 50, 20), random.random((20, 4)))
    model.fit(estimate, 7 * estimate.seconds)
    np.testing.assert_allclose(model.predict(estimate), 7 * estimate.seconds, rtol=1e-5)


def test_a_failure_counts_as_slow():
    model, (estimate, seconds) = CostModel(0), population(40, 0)
    model.fit(estimate, np.where(estimate.features[:, 0] > 0.5, np.inf, seconds))
    predicted = model.predict(unseen := population(200, 1)[0])
    assert predicted[unseen.features[:, 0] > 0.6].min() > 2 * np.median(
        predicted[unseen.features[:, 0] < 0.4]
    )


def test_uncertainty_is_that_of_a_gaussian_process():
    random = np.random.default_rng(0)
    candidates, tried = random.random((30, 5)), random.random((6, 5))
    uncertainty = Uncertainty(candidates, tried)
    uncertainty.count_as_tried(3)
    tried = np.vstack([tried, candidates[3]])
    among, across = (np.exp(-np.abs(x[:, None] - tried).mean(axis=2)) for x in (tried, candidates))
    explained = across * np.linalg.solve(among + 0.02 * np.eye(7), across.T).T
    np.testing.assert_allclose(uncertainty.deviations**2, 1 - explained.sum(axis=1), atol=1e-5)
