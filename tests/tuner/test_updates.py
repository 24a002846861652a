"""The finalists of an elementwise formula are timed in place too."""

import math

import numpy as np
import pytest

import schedules
import te
from targets.llvm.cpu import Cpu
from targets.timing import Timing
from tuner.measure.payload import Packer
from tuner.measure.updates import updated_inputs
from tuner.measure.worker import Worker
from tuner.records.schema import Entry
from tuner.workload import Workload


def workload_of(formula, n=512):
    X, G = te.placeholder((n, n), name="X"), te.placeholder((n, n), name="G")
    return Workload([te.compute((n, n), lambda i, j: formula(X, G, i, j), name="New")])


def step(X, G, i, j):
    return X[i, j] - 0.5 * G[i, j]


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (workload_of(step), {"New": "X"}),
        (workload_of(step, 64), {}),
        (workload_of(lambda X, G, i, j: X[j, i] + G[i, j]), {}),
        (workload_of(lambda X, G, i, j: te.sum(X[i, k := te.reduce_axis((0, 512))], k)), {}),
    ],
)
def test_only_a_large_elementwise_output_is_taken_for_an_update(workload, expected):
    arrays = {x: np.empty(workload.shape(x.tensor), x.dtype) for x in workload.parameters}
    assert {x.name: y.name for x, y in updated_inputs(workload, arrays).items()} == expected


def test_a_finalist_that_loses_more_in_place_than_it_gains_is_passed_over(monkeypatch):
    workload, worker, load = workload_of(step), Worker(), Cpu.load
    worker.add("", Packer(workload, "llvm").pack().packed)
    times, finalists = {}, []
    for factor, pair in [(8, (1.0, 0.6)), (16, (0.96, 0.75)), (32, (0.98, 0.58))]:
        s = schedules.create_schedule(New := workload.outputs[0])
        s[New].split(New.op.axis[1], factor)
        finalists.append(worker.compile(Entry("", s.to_json())))
        times[s.to_json()] = pair

    def with_set_times(cpu, schedule, binary, bound, arrays):
        kernel, (x, g, new) = load(cpu, schedule, binary, bound, arrays), arrays.values()

        def time(seconds):
            expected = x - 0.5 * g
            kernel.once()
            assert np.array_equal(new, expected)
            return Timing(times[schedule.to_json()][x is new], 0, 0, 1)

        return kernel._replace(time=time)

    monkeypatch.setattr(Cpu, "load", with_set_times)
    worker.calibrate(finalists[0], None)
    assert worker.remeasure(finalists, 0) == pytest.approx([1.0, math.inf, 0.98])
