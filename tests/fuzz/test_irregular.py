"""No schedule of a scatter or of ragged rows changes an answer."""

import pytest

from tests.fuzz.campaign import run_cases
from tests.fuzz.irregular import IrregularCase


def check(seeds, target=None):
    outcomes = list(run_cases(seeds, target=target, kind=IrregularCase))
    if failures := [x.failure for x in outcomes if x.failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert sum(x.ran for x in outcomes) > len(outcomes) / 2
    return outcomes


def test_random_schedules_give_the_evaluators_answer():
    check(range(60))


def test_random_schedules_for_a_gpu_do_too(gpu):
    assert any("atomic" in x.features for x in check(range(4, 14), gpu))
