"""No way to pack a product into words changes an answer."""

import pytest

from tests.fuzz import aarch64
from tests.fuzz.campaign import run_cases
from tests.fuzz.products import ProductCase


def check(seeds, target=None):
    outcomes = list(run_cases(seeds, target=target, kind=ProductCase))
    if failures := [x.failure for x in outcomes if x.failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert sum("words" in x.features for x in outcomes) > len(outcomes) / 3


def test_random_schedules_give_the_evaluators_answer():
    check(range(60))


@pytest.mark.skipif(bool(aarch64.missing_tools()), reason=aarch64.missing_tools())
def test_random_schedules_for_arms_instructions_do_too():
    check(range(100, 116), aarch64.WITH_I8MM)


def test_random_schedules_for_a_gpu_do_too(gpu):
    check(range(12), gpu)
