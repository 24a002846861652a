"""The benchmarks' contenders agree with their references, at small sizes. Nothing is timed."""

import sys

import numpy as np
import pytest

from benchmarks import contest, method, suite
from benchmarks.__main__ import main


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    for name, value in {
        "ROUNDS": 1,
        "MIN_CALLS": 1,
        "PAUSE_SECONDS": 0,
        "ROUND_SECONDS": 0,
    }.items():
        monkeypatch.setattr(method, name, value)
    monkeypatch.setattr(method, "keep_freed_pages", lambda: None)
    torch = pytest.importorskip("torch")
    with torch.enable_grad():  # The contest turns it off.
        yield


@pytest.mark.parametrize(
    "case",
    [*suite.FORMULAS, *suite.LOW_PRECISION, *suite.IRREGULAR, *suite.WIDENED],
    ids=lambda case: case.name,
)
def test_a_formula_and_its_peers_are_right(case):
    most = 64 if "block" in case.sizes else 40
    sizes = ",".join(f"{name}={min(size, most)}" for name, size in case.sizes.items())
    result = contest.run(suite.find(f"{case.name}:{sizes}"), 0, 0)
    assert result.timing(contest.UNTUNED).error < 0.01


def test_an_index_that_is_off_by_one_is_wrong():
    with pytest.raises(AssertionError, match="is wrong"):
        method.check("ours", np.array([4000, 8]), np.array([4000, 7]), "int64")


def test_a_named_formula_gets_the_columns_of_its_table(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "sgd:n=100", "--seconds=0"])
    main()
    heading, _, row, *_ = capsys.readouterr().out.splitlines()
    cells = dict(zip(heading.split(" | "), row.split(" | "), strict=True))
    assert cells["Workspace"] == "0.00 MiB" and "100 floats" in cells["Work"]


def test_the_seed_decides_the_shapes_of_the_sweep():
    first, again, other = ([case.name for case in suite.sweep(seed)] for seed in (1, 1, 2))
    assert first == again and not set(first) & set(other)
