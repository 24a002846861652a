"""No schedule of a scan and its readers changes an answer."""

import pytest

from schedules.lower.nest.scans import ScanNest
from tests.fuzz.campaign import run_cases
from tests.fuzz.scans import ScanCase


def check(seeds, target=None):
    outcomes = list(run_cases(seeds, target=target, kind=ScanCase))
    if failures := [x.failure for x in outcomes if x.failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert sum("attached scan" in x.features for x in outcomes) > len(outcomes) / 3
    assert sum("reverse" in x.changed for x in outcomes) >= 2


def test_random_schedules_give_the_evaluators_answer():
    check(range(100))


def test_random_schedules_for_a_gpu_do_too(gpu):
    check(range(50), gpu)


def test_a_state_that_is_always_overwritten_in_place_is_found(monkeypatch):
    monkeypatch.setattr(ScanNest, "_reads_own_element", lambda *_: True)
    failures = (ScanCase(seed, "llvm").run().failure for seed in range(100))
    assert " is " in next(filter(None, failures)).splitlines()[-1]
