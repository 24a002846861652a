"""Timing beside a neighbour that comes and goes, on a simulated machine."""

import math
import random
import statistics
from types import SimpleNamespace

import pytest

from targets.timing import LoadedKernel, Timing, time_calls
from tuner.measure import limit, turns, worker
from tuner.measure.turns import Baseline, Race, compare
from tuner.records.schema import Entry

MS = 1e-3
SLICE = 4 * MS


class Machine:
    """It has two cores. While `is_busy`, a neighbour has one, and interrupts some calls too."""

    def __init__(self, seed):
        self.now = self.used = 0.0
        self.random = random.Random(seed)
        self.is_busy = lambda now: False
        self.drift = lambda now: 1
        self.interruptions = 0.3  # for each millisecond

    def call(self, quiet, busy):
        is_busy = self.is_busy(self.now)
        seconds = (busy if is_busy else quiet) * self.drift(self.now)
        seconds *= 1 + self.random.expovariate(100)
        if is_busy and self.random.random() < self.interruptions * seconds / MS:
            seconds += SLICE
        self.now += seconds
        self.used += seconds * (1 if is_busy else 2)
        return seconds

    def kernel(self, quiet, busy=None):
        def time(seconds):
            stop, calls = self.now + seconds, []
            while not calls or self.now < stop:
                calls.append(self.call(quiet, busy or quiet))
            return Timing(statistics.median(calls), 0, min(calls), len(calls))

        return LoadedKernel(lambda: self.call(quiet, busy or quiet), time)


@pytest.fixture(params=range(3))
def machine(request, monkeypatch):
    machine = Machine(request.param)
    for module in (turns, limit):
        monkeypatch.setattr(module, "monotonic", lambda: machine.now)
    monkeypatch.setattr(limit, "process_time", lambda: machine.used)
    return machine


def trial(baseline, kernel, best):
    return baseline.ratio(kernel, kernel.once(), best)


def final(machine, kernels, between=lambda: None):
    """Each has a trial, and then all are raced. The first is the default."""
    timer, candidates = worker.Worker(), [SimpleNamespace(entry=Entry("", x)) for x in kernels]
    verifier = SimpleNamespace(poison=lambda _: None, check=lambda *_, **__: None)
    timer._load = lambda x: worker._Loaded(kernels[x.entry.trace], ([], [], verifier), True)
    timer._packed[""] = SimpleNamespace(other_bytes=0)
    timer._load_in_place = lambda _: None
    timer.set_baseline(candidates[0])
    for candidate in candidates[1:]:
        timer.measure(candidate, 1)
    between()
    return dict(zip(kernels, timer.remeasure(candidates, 0.5), strict=True))


def winner(times):
    return min(times, key=times.get)


def test_spoiled_rounds_do_not_count():
    ratio, _, rounds = compare([0.80, 4.81, 0.84, 0.81, 0.88], [1.00, 1.01, 1.05, 5.02, 1.09])
    assert (ratio, rounds) == (pytest.approx(0.8), 3)


def test_interruptions_make_no_false_best_and_hide_no_true_one(machine):
    baseline = Baseline(machine.kernel(MS))
    machine.is_busy = lambda now: now % 0.3 < 0.2
    for cost in (0.8, 1.0, 1.3):
        ratios = [trial(baseline, machine.kernel(cost * MS), 0.9) for _ in range(50)]
        least, *_, most = statistics.quantiles(ratios, n=10)
        assert [least, most] == pytest.approx([cost, cost], rel=0.05)
        assert min(ratios) >= min(0.9, 0.85 * cost)


def test_a_candidate_does_not_take_the_lead_because_the_default_was_held_up(machine):
    baseline = Baseline(machine.kernel(MS, busy=5 * MS))
    machine.is_busy, machine.interruptions = lambda now: True, 0
    assert trial(baseline, machine.kernel(1.2 * MS), 0.9) == 0.9
    assert trial(baseline, machine.kernel(0.5 * MS), 0.9) < 0.9


def test_a_candidate_that_is_held_up_for_a_whole_trial_gets_more_turns(machine):
    baseline, kernel = Baseline(machine.kernel(MS)), machine.kernel(0.8 * MS, busy=60 * MS)
    first, start = kernel.once(), machine.now
    machine.is_busy, machine.interruptions = lambda now: now < start + 50 * MS, 0
    assert baseline.ratio(kernel, first, 1) == pytest.approx(0.8, rel=0.05)


def test_a_trial_is_short_unless_it_might_be_the_best(machine):
    baseline, took = Baseline(machine.kernel(MS)), []
    for cost in (0.9, 1.5, 200):
        kernel = machine.kernel(cost * MS)
        first, start = kernel.once(), machine.now
        assert baseline.ratio(kernel, first, 1) == pytest.approx(cost, rel=0.08)
        took.append(machine.now - start)
    assert 20 * MS > took[0] > 2 * took[1] > took[2] == 0


def test_a_load_that_comes_and_goes_does_not_pick_the_winner(machine):
    machine.is_busy = lambda now: now % 0.2 > 0.05
    costs = {"default": (1, 2), "best": (0.9, 1.8), "close": (0.94, 1.7), "serial": (1.5, 1.5)}
    times = final(machine, {x: machine.kernel(a * MS, b * MS) for x, (a, b) in costs.items()})
    assert winner(times) == "best" and times["best"] == pytest.approx(0.9 * MS, rel=0.03)


@pytest.mark.parametrize("lasts", [0.7, math.inf])
def test_a_load_that_arrives_for_the_final_does_not_pick_the_winner(machine, lasts):
    def load_arrives():
        start = machine.now
        machine.is_busy = lambda now: now < start + lasts

    costs = {"default": (1, 2), "best": (0.9, 1.8), "serial": (1.5, 1.5)}
    kernels = {x: machine.kernel(a * MS, b * MS) for x, (a, b) in costs.items()}
    machine.interruptions = 0.05
    assert winner(final(machine, kernels, load_arrives)) == "best"


def test_the_luckiest_of_equals_does_not_displace_the_default(machine):
    machine.is_busy = lambda now: now % 0.2 > 0.1
    assert winner(final(machine, {str(n): machine.kernel(MS) for n in range(8)})) == "0"


def test_a_finalist_that_drops_out_does_not_win_when_the_machine_slows(machine):
    machine.drift = lambda now: 1 if now < 0.05 else 3
    costs = 1.0, 1.5, 0.9
    times = Race({n: machine.kernel(x * MS) for n, x in enumerate(costs)}, 0.2).seconds
    assert [x / times[0] for x in times.values()] == pytest.approx(costs, rel=0.03)


@pytest.fixture
def share(machine):
    """Of the peak, for a kernel whose arithmetic takes a millisecond on both cores."""
    gauge = machine.kernel(0.1 * MS, busy=0.2 * MS)
    device = SimpleNamespace(threads=2, peak_flops=lambda x: 0.1 / gauge.time(x).best)
    known = limit.Limit(device)
    return lambda *costs: known.share(machine.kernel(*(x * MS for x in costs)), 1)


def test_a_neighbour_does_not_end_a_search_by_lowering_the_peak(machine, share):
    machine.is_busy = lambda now: True
    machine.interruptions = 0
    assert share(2.02, 2.02) == 0  # it is at the peak of one core
    machine.is_busy = lambda now: False
    assert share(2.02) == pytest.approx(0.5, abs=0.03) and share(1.01) > 0.95
    machine.is_busy = lambda now: True
    assert share(2.02, 2.02) < 0.55


def test_a_kernel_that_beats_the_peak_is_not_at_the_limit(share):
    assert share(0.7) == 0


def test_an_interrupted_first_batch_does_not_leave_the_batches_short():
    calls, delays = [], iter([SLICE])

    def clock(work):
        before = len(calls)
        work()
        return (len(calls) - before + 1) * 1e-6 + next(delays, 0)  # reading it takes a call's time

    timing = time_calls(lambda: calls.append(0), 0, samples=5, clock=clock)
    assert timing.median == pytest.approx(1e-6, rel=0.02)
