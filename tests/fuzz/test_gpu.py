"""No schedule for a GPU changes an answer, races or leaves its buffers."""

import pytest

from tests.fuzz import gpu_steps
from tests.fuzz.campaign import kernels_changed, kernels_with, run_cases


def passed(seeds, target):
    outcomes = list(run_cases(seeds, jobs=2, target=target))
    if failures := [x.failure for x in outcomes if x.failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert sum(x.ran for x in outcomes) > 0.8 * len(outcomes)
    return outcomes


def test_random_schedules_and_points_of_the_tuners_space_give_the_evaluators_answer(gpu):
    outcomes = passed(range(100), gpu)
    own = {name: n for name, n in kernels_changed(outcomes).items() if hasattr(gpu_steps, name)}
    assert len(own) == 9 and min(own.values()) >= 3, own
    assert min((features := kernels_with(outcomes)).values()) >= 3, features


@pytest.mark.parametrize(
    ("sanitizer", "seeds"), [("address", range(100, 120)), ("thread", range(120, 134))]
)
def test_random_schedules_are_clean_under_the_sanitizers(sanitizer, seeds):
    assert kernels_with(passed(seeds, f"cuda -emulate -sanitize={sanitizer}"))["barrier"] >= 4
