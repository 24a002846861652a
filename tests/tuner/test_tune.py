"""Tuning from Python: budgets, records, and hand schedules."""

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from targets.llvm.cpu import Cpu
from tests.tuner.common import assert_multiplies, matmul, python, recorded
from tuner.cli import builtin
from tuner.records.schema import ranked
from tuner.search import peak
from tuner.space import DerivedSpace
from tuner.space.base import Knob
from tuner.workload import Workload

pytestmark = pytest.mark.filterwarnings("error")


def test_tuning_measures_as_many_candidates_as_asked_and_returns_the_best(db):
    kernel = tuner.tune(matmul(), trials=10, seed=0)
    assert_multiplies(kernel)
    trials = recorded(db)
    assert [trial.status for trial in trials] == ["ok"] * 10
    assert kernel.trace == min((x for x in trials if x.retimed), key=lambda x: x.retimed).trace


def test_a_search_ends_at_the_machine_s_limit_unless_it_was_asked_for_trials(db, monkeypatch):
    monkeypatch.setattr(peak, "AT_THE_LIMIT", 0)
    monkeypatch.setattr(Cpu, "least_peak", 0)
    assert tuner.tune(matmul(), seconds=600).origin.endswith("peak, so the search ended")
    assert 1 < (first := len(recorded(db))) < 60
    assert "peak" not in tuner.tune(matmul(), trials=12).origin
    assert len(recorded(db)) == first + 12


def test_the_limit_counts_only_products_that_no_schedule_could_avoid():
    a, b, c = matmul(3, 5, 7)
    r = te.reduce_axis((0, 7))
    shared = te.compute((3, 5), lambda i, j: te.sum(a[i, r] * a[i, r], axis=r))
    largest = te.compute((3, 5), lambda i, j: te.max(a[i, r] * b[r, j], axis=r))
    cases = [a, b, c], [a, shared], [a, b, largest], matmul(3, 5, 7, "int32")
    assert [peak.product_flops(Workload.of(x)) for x in cases] == [210, 42, 0, 0]


def test_the_printed_schedule_rebuilds_the_kernel():
    x, y = builtin.conv2d(1, 8, 8, 4, 16)
    kernel = tuner.tune([x, y], trials=3)
    scope = {"schedules": schedules, "te": te, "relu": y}
    exec(kernel.schedule, scope)
    assert targets.build(scope["s"], [x, scope["relu"]]).source("asm") == kernel.source("asm")


def test_a_second_run_repeats_no_trial(db):
    tuner.tune(matmul(), trials=5, seed=0)
    first = recorded(db)
    tuner.tune(matmul(), trials=5, seed=0)
    assert len({trial.trace for trial in recorded(db)}) == 10
    assert [x.seconds for x in recorded(db)[:5]] == [x.seconds for x in first]


def test_a_space_of_three_points_takes_three_trials(db, monkeypatch):
    class ThreePoints(DerivedSpace):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            [outline] = self._outlines
            [group] = outline.spaces
            keep = {"register tile": [[1, 1], [2, 1], [3, 1]], "vector axis": [1]}
            knobs = [
                Knob(x.name, keep.get(x.name.split(": ")[1], x.options[:1])) for x in self.knobs
            ]
            for owner in (self, outline, group):
                owner.knobs, owner.size = knobs, 3
                owner.counts = np.array([len(knob.options) for knob in knobs])

    monkeypatch.setattr("tuner.variants.DerivedSpace", ThreePoints)
    assert_multiplies(tuner.tune(matmul(), trials=100))
    assert len(recorded(db)) == 3


@pytest.mark.parametrize("budget", [{"seconds": 0.001}, {"seconds": 0}, {"trials": 0}])
def test_a_budget_too_short_for_a_trial_gives_the_default_and_says_so(budget, db):
    with pytest.warns(tuner.TuningWarning, match="default schedule.*too short"):
        kernel = tuner.tune(matmul(), **budget)
    assert kernel.trace == tuner.build(matmul()).trace
    assert_multiplies(kernel)
    assert not recorded(db)


def test_building_needs_no_database_and_makes_none(db):
    kernel = tuner.build(matmul())
    assert_multiplies(kernel)
    assert "default" in kernel.origin and "no record" in kernel.origin
    assert not db.exists()


def test_a_record_serves_renamed_tensors_in_another_process_and_misses_say_why(db):
    tuner.tune(matmul(), trials=6)
    result = python(
        "import tuner; from tests.tuner.common import matmul\n"
        "kernel = tuner.build(matmul(names='xyz')); print(kernel.origin, kernel.trace, sep='\\n')"
    )
    origin, trace = result.stdout.splitlines()
    assert origin.startswith("tuned") and trace == ranked(recorded(db))[0].trace
    with pytest.warns(tuner.TuningWarning, match=r"only as float32\[24, 32\].*not float64"):
        tuner.build(matmul(dtype="float64"))
    with pytest.warns(tuner.TuningWarning, match=r"only for .*, not .*\(x86-64|generic"):
        tuner.build(matmul(), "llvm -mtriple=aarch64-linux-gnu")
    with pytest.warns(tuner.TuningWarning, match="threads, not .* with 77"):
        tuner.build(matmul(), "llvm -threads=77")
    assert "other shapes" in tuner.build(matmul(m=25)).origin


def test_a_record_serves_other_weights():
    def layer(weights):
        x, w, r = te.placeholder((8, 16)), te.constant(weights), te.reduce_axis((0, 16))
        return [x, te.compute((8, 24), lambda i, j: te.sum(x[i, r] * w[r, j], axis=r))]

    tuner.tune(layer(np.ones((16, 24), "float32")), trials=3)
    weights = np.arange(16 * 24, dtype="float32").reshape(16, 24)
    kernel = tuner.build(layer(weights))
    assert kernel.origin.startswith("tuned")
    np.testing.assert_array_equal(kernel(np.eye(8, 16, dtype="float32")), weights[:8])


def test_arguments_keep_the_callers_order():
    a, b, c = matmul()
    unused = te.placeholder((2,))
    kernel = tuner.tune([c, b, unused, a], trials=2)
    assert_multiplies(lambda x, y: kernel(y, np.zeros(2, "float32"), x))


def test_a_hand_schedule_is_tried_and_raced(db):
    a, b, c = matmul()
    s = schedules.create_schedule(c)
    s[c].vectorize(c.op.axis[1])
    assert_multiplies(tuner.tune([a, b, c], trials=4, start=s))
    [by_hand] = [trial for trial in recorded(db) if trial.trace == s.to_json()]
    assert by_hand.retimed


def test_hand_schedules_that_contradict_each_other_are_refused():
    *_, c = args = matmul()
    plain, split = schedules.create_schedule(c), schedules.create_schedule(c)
    split[c].split(c.op.axis[0], 2)
    with pytest.raises(tuner.TuningError, match="must begin with the steps of fixed="):
        tuner.tune(args, start=plain, fixed=split)
    with pytest.raises(tuner.TuningError, match="takes no start= or fixed="):
        tuner.tune(args, start=plain, template=print)
    with pytest.raises(tuner.TuningError, match="created from the very tensors"):
        tuner.tune(args, fixed=schedules.create_schedule(matmul()[2]))


def test_a_fixed_schedule_begins_every_candidate_and_sets_the_layouts(db):
    a, b, c = matmul()
    tuner.tune([a, b, c], trials=2)
    s = schedules.create_schedule(c)
    s[b].transform_layout(lambda k, j: [j, k])
    s[c].parallel(s[c].split(c.op.axis[0], 12)[0])
    kernel = tuner.tune([a, b, c], trials=6, fixed=s)
    assert_multiplies(lambda x, y: kernel(x, y.T))
    assert all(x.trace.startswith(s.to_json()[:-2]) for x in recorded(db)[2:])
    assert tuner.build([a, b, c], fixed=s).trace == kernel.trace
    assert_multiplies(tuner.build([a, b, c]))


def test_symbolic_sizes_come_from_example_inputs():
    a, b, _ = args = matmul(m=te.var("m"))
    with pytest.raises(tuner.TuningError, match=r"sizes \[m\].*inputs="):
        tuner.tune(args, trials=2)
    inputs = {a: np.ones((50, 32), "float32"), b: np.ones((32, 40), "float32")}
    assert_multiplies(tuner.tune(args, trials=4, inputs=inputs), m=7)
    assert tuner.build(args).origin.startswith("tuned")


def test_random_indices_leave_room_for_arithmetic():
    x, rows = te.placeholder((64,)), te.placeholder((200,), "int32")
    picked = te.compute((200,), lambda i: x[rows[i] * 8 + 1])
    assert (
        tuner.tune([x, rows, picked], trials=2)(np.arange(64, dtype="float32"), [2] * 200) == 17
    ).all()


def test_indices_that_random_data_cannot_give_are_asked_for():
    x, starts = te.placeholder((10,)), te.placeholder((200,), "int32")
    picked = te.compute((200,), lambda i: x[starts[i] - 20])
    with pytest.raises(tuner.TuningError, match=r"out of bounds.*inputs="):
        tuner.tune([x, starts, picked], trials=2)
    inputs = {x: np.arange(10, dtype="float32"), starts: np.full(200, 23, "int32")}
    assert (tuner.tune([x, starts, picked], trials=2, inputs=inputs)(*inputs.values()) == 3).all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (lambda a, b, c: c, {}, "list of the input and output tensors"),
        (lambda a, b, c: schedules.create_schedule(c), {"target": []}, "start="),
        (lambda *args: args, {"template": 3}, "must be a function"),
        (lambda a, b, c: [a, b], {}, "nothing to compute"),
        (lambda a, b, c: [a, c], {}, "input 'B' is missing"),
        (lambda *args: args, {"seconds": -1}, "seconds must be"),
        (lambda *args: args, {"seconds": float("nan")}, "seconds must be"),
        (lambda *args: args, {"trials": 2.5}, "trials must be"),
        (lambda *args: args, {"seed": -1}, "seed must be"),
        (lambda *args: args, {"inputs": {}}, "lacks 'A'"),
        (lambda *args: args, {"target": "gpu"}, "unknown target"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(arguments, options, message, db):
    with pytest.raises(te.TilewrightError, match=message):
        tuner.tune(arguments(*matmul()), **options)
    assert not db.exists()


def test_importing_the_packages_loads_nothing_heavy():
    heavy = "{'xgboost', 'scipy', 'typer', 'rich', 'ml_dtypes'}"
    result = python(f"import sys, te, schedules, targets, tuner; print({heavy} & set(sys.modules))")
    assert result.stdout == "set()\n"


def test_bfloat16_is_tuned_by_name_alone():
    result = python(
        "import te, tuner; A = te.placeholder((8,), 'bfloat16');"
        "kernel = tuner.tune([A, te.compute((8,), lambda i: A[i] * 2)], trials=2);"
        "import numpy; print(kernel(numpy.ones(8, 'bfloat16')).sum())"
    )
    assert result.stdout == "16\n"
