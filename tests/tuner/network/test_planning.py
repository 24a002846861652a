"""The three planners, each against an exhaustive search or its own invariant."""

import itertools
import random

import numpy as np
import pytest

import te
import tuner
from tuner.network import planner, tune
from tuner.network.formats import Demand, plan_formats
from tuner.network.layers import LayerTask
from tuner.network.memory import assign_slots


def total(demands, choices, copy_seconds):
    """Each tensor is made in one format, and copied once if any reader wants the other."""
    made, wanted, seconds = {}, set(), 0
    for (inputs, outputs, options), formats in zip(demands, choices, strict=True):
        seconds += options[formats]
        wanted |= set(zip(inputs, formats, strict=False))
        made |= dict(zip(outputs, formats[len(inputs) :], strict=True))
    return seconds + sum(copy_seconds[x] for x, name in wanted if made[x] != name)


@pytest.mark.parametrize("seed", range(30))
def test_the_format_plan_is_the_cheapest_across_branches_and_joins(seed):
    rng, demands = random.Random(seed), []
    for n in range(6):
        inputs = rng.sample(range(n), min(n, rng.choice((1, 1, 2))))
        every = list(itertools.product("AB", repeat=len(inputs) + 1))
        options = {formats: rng.random() for formats in rng.sample(every, min(len(every), 3))}
        demands.append(Demand(inputs, [n], options))
    copy_seconds = [rng.random() / 2 for _ in demands]
    plan = plan_formats(demands, lambda copy: copy_seconds[copy.tensor])
    paid = sum(x.seconds[y.formats] for x, y in zip(demands, plan, strict=True))
    paid += sum(copy_seconds[copy.tensor] for step in plan for copy in step.copies)
    everything = itertools.product(*(demand.seconds for demand in demands))
    assert paid == pytest.approx(min(total(demands, x, copy_seconds) for x in everything))


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_live_together_never_overlap(seed):
    rng = random.Random(seed)
    sizes = {n: rng.choice((0, 1, 300, 5000, 70000)) for n in range(60)}
    uses = [[n, *rng.sample(range(max(n - 6, 0), n + 1), min(n, 2))] for n in sizes]
    slots = assign_slots(uses, sizes)
    last = {x: n for n, used in enumerate(uses) for x in used}
    for a, b in itertools.combinations(sizes, 2):
        assert last[a] < b or slots[a] != slots[b]
    lengths = {slots[x]: sizes[x] for x in sorted(sizes, key=sizes.get)}
    most_at_once = max(sum(sizes[x] for x in sizes if x <= n <= last[x]) for n in sizes)
    assert sum(lengths.values()) <= 1.3 * most_at_once


def test_the_budget_goes_where_most_time_can_be_won():
    gains = {
        "slow, and far from its floor": tune.gain(10, 2, 0),
        "slow, but at its floor": tune.gain(10, 9.5, 0),
        "searched for long already": tune.gain(10, 2, 200),
        "tiny": tune.gain(0.01, 0, 0),
    }
    shares = tune.shares(gains, 100)
    assert list(shares) == [
        "slow, and far from its floor",
        "searched for long already",
        "slow, but at its floor",
    ]
    assert sum(shares.values()) == pytest.approx(100) and max(shares.values()) > 70
    assert tune.shares(gains, 2) == {"slow, and far from its floor": 2}


def test_a_reformat_that_only_a_first_estimate_favours_is_not_made(monkeypatch):
    first_look = LayerTask.__init__

    def misjudged(task, declared, formats, *others):
        first_look(task, declared, formats, *others)
        task.estimate *= 100 if set(formats) == {"HWC"} else 1

    monkeypatch.setattr(LayerTask, "__init__", misjudged)
    x = te.placeholder((1, 64, 14, 14), name="x")
    y = te.ops.conv(x, np.ones((64, 64, 1, 1), "float32"))
    assert not tuner.compile_model([x, y], formats={x: "HWC", y: "HWC"}).reformats
    monkeypatch.setattr(planner, "_SECOND_LOOKS", 0)
    assert tuner.compile_model([x, y], formats={x: "HWC", y: "HWC"}).reformats
