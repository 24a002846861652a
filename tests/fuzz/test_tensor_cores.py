"""No way to feed tensor cores changes an answer."""

import pytest

from tests.fuzz.campaign import run_cases
from tests.fuzz.tensor_cores import TensorCoreCase


def test_random_tiles_and_memories_give_the_evaluators_answer(gpu):
    outcomes = list(run_cases(range(10), target=gpu, kind=TensorCoreCase))
    if failures := [x.failure for x in outcomes if x.failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert all(x.ran for x in outcomes)
