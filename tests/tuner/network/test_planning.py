"""The three planners, each against an exhaustive search or its own invariant."""

import itertools
import random

import numpy as np
import pytest

import te
import tuner
from tuner.network import tune
from tuner.network.formats import Demand, plan_formats
from tuner.network.guesses import along_channels
from tuner.network.layers import LayerTask
from tuner.network.memory import assign_slots
from tuner.workload import Workload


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
    assert sum(shares.values()) == pytest.approx(100) and max(shares.values()) > 60
    assert tune.shares({"a": 9, "b": 4, "c": 0.1}, 20) == pytest.approx({"a": 12.45, "b": 7.55})
    assert tune.shares({"a": 9, "b": 4}, 20, start=3) == {"a": 20}  # on a slow machine
    assert tune.shares(gains, 2) == {"slow, and far from its floor": 2}


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def guessed(*args):
    return along_channels(Workload.of(list(args)))


def test_the_channels_are_followed_through_a_layer_to_its_arguments():
    x, nhwc = te.placeholder((1, 8, 6, 7), name="x"), te.placeholder((1, 6, 7, 8), name="nhwc")
    assert guessed(x, te.ops.conv(x, weights(4, 8, 1, 1))) == (("HWC", "HWC"), True)
    pooled = te.ops.max_pool(te.ops.transpose(nhwc, (0, 3, 1, 2)), 2)
    assert guessed(nhwc, pooled) == (("LINEAR", "HWC"), True)
    assert guessed(x, te.ops.relu(x)) == (("HWC", "HWC"), False)
    scores = te.ops.matmul(x, te.ops.transpose(x, (0, 1, 3, 2)))
    assert not guessed(x, scores)[1] and not guessed(x, te.ops.softmax(x))[1]


@pytest.fixture
def estimated(monkeypatch):
    """Give it a function from formats to seconds. Its list has those that were asked for."""

    def replace_estimates(seconds):
        def estimate(task):
            asked.add(formats := tuple(task.options.formats_of(x)[0] for x in task._args))
            return seconds(formats)

        asked = set()
        monkeypatch.setattr(LayerTask, "estimate", property(estimate))
        monkeypatch.setattr("targets.host.usable_cores", lambda: 1)
        return asked

    return replace_estimates


def three_convolutions():
    x = y = te.placeholder((1, 64, 14, 14), name="x")
    for _ in range(3):
        y = te.ops.conv(y, weights(64, 64, 1, 1))
    return x, y


def test_formats_that_no_plan_takes_are_never_estimated(estimated):
    asked, (x, y) = estimated(lambda formats: 1e-6), three_convolutions()
    engine = tuner.compile_model([x, y], formats={x: "HWC", y: "HWC"})
    assert asked == {("HWC", "HWC")} and not engine.reformats


def test_a_layer_that_disappoints_in_the_formats_that_it_prefers_gets_others(estimated):
    estimated(lambda formats: 1e-3 if "HWC" in formats else 1e-4)
    x, y = three_convolutions()
    engine = tuner.compile_model([x, y], formats={x: "HWC", y: "HWC"})
    assert [copy.target for copy in engine.reformats] == ["LINEAR", "HWC"]


def test_a_reformat_goes_into_a_layer_that_does_it_for_less(estimated):
    estimated(lambda formats: 2e-6 if set(formats) == {"LINEAR"} else 1e-6)
    assert not tuner.compile_model(list(three_convolutions())).reformats


def test_weights_that_are_inputs_are_read_as_they_lie_beside_an_image_in_another_format():
    x, weights = (
        te.placeholder((1, 256, 7, 7), name="x"),
        te.placeholder((256, 256, 3, 3), name="w"),
    )
    y = te.ops.conv(x, weights, padding=1)
    engine = tuner.compile_model([x, weights, y], formats={x: "HWC", y: "HWC"}, algorithms="direct")
    assert [layer.input_formats for layer in engine.layers] == [("HWC", "LINEAR")]
    feeds = {
        z: np.random.default_rng(0).integers(-3, 4, z.shape).astype("float32") for z in (x, weights)
    }
    [result] = engine.run([engine.inputs[0].pack(feeds[x]), feeds[weights]])
    np.testing.assert_array_equal(engine.outputs[0].unpack(result), te.evaluate(y, feeds))
