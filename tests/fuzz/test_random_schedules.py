"""No schedule changes an answer."""

import pytest

from tests.fuzz.campaign import kernels_changed, kernels_with, median_accepted, run_cases

SEEDS = range(250)


@pytest.fixture(scope="module")
def outcomes():
    return list(run_cases(SEEDS))


def test_random_schedules_give_the_evaluators_answer(outcomes):
    if failures := [x.failure for x in outcomes if x.failure]:
        pytest.fail("\n".join(failures), pytrace=False)


def test_most_cases_run_a_kernel_with_a_schedule_of_several_steps(outcomes):
    assert sum(x.ran for x in outcomes) > len(outcomes) / 2
    assert median_accepted(outcomes) >= 5


def test_every_feature_is_in_one_kernel_in_forty(outcomes):
    rare = {name: n for name, n in kernels_with(outcomes).items() if n < len(outcomes) / 40}
    assert not rare


def test_every_primitive_changes_the_code_of_one_kernel_in_forty(outcomes):
    rare = {name: n for name, n in kernels_changed(outcomes).items() if n < len(outcomes) / 40}
    assert not rare
