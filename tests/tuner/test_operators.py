"""The operator protocol, from the point of view of someone who writes an operator."""

import ctypes
import subprocess
import time
from collections import Counter

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from tests.helpers import assert_same, whole_numbers
from tests.tuner.common import python, recorded
from tests.user_operators import Blur, NumpyBlur, blurred, declare
from tuner.records.database import Database

BOTH = ["LINEAR", "HWC"]


def assert_blurs(kernel, batch=2):
    x, (source, result) = whole_numbers(batch, 5, 7, 10), kernel.parameters
    assert_same(result.unpack(kernel(source.pack(x))), blurred(x))


def timed_choices(path):
    """For each plan on record, its tactic and formats, and how many trials it got."""
    with Database(path) as database:
        [task] = database.records()
        variants = database.variants(task)
        choices = (
            variants[x.variant].choices[0] for x in database.trials(task) if x.status == "ok"
        )
        return Counter((choice.tactic, *choice.formats) for choice in choices)


class Twice(te.Operator):
    def formula(self, *inputs):
        return te.compute(inputs[0].shape, lambda *i: 2 * inputs[0][i], name="Y")


def test_a_simple_operator_needs_only_its_formula():
    X = te.placeholder((2, 3, 4), name="X")
    Y = (operator := Twice())(X)
    assert (type(Y.operator), Y.operands, X.operator) == (Twice, (X,), None)
    assert (operator.output_shapes(X), operator.output_types(X)) == ([(2, 3, 4)], ["float32"])
    assert (operator.cache_id(), operator.metadata(), operator.format_combination_limit) == (
        None,
        None,
        100,
    )
    kernel, x = tuner.build([X, Y]), whole_numbers(2, 3, 4)
    assert_same(kernel(x), 2 * x)
    assert [(c.operator, c.tactic, c.formats) for c in kernel.choices] == [
        ("Twice", 0, ("LINEAR",) * 2)
    ]


def test_a_tuned_operator_is_rebuilt_in_a_new_process_with_no_timing(db):
    n = te.var("n")
    X, Y = args = declare(Blur(), n)
    kernel = tuner.tune(
        args, trials=8, formats={X: BOTH, Y: BOTH}, direct_io=True, profiles=[{n: (1, 2, 9)}]
    )
    assert set(timed_choices(db)) == {(tactic, x, x) for tactic in (1, 7) for x in BOTH}
    script = f"""
import subprocess, time, te, tuner
from tests.tuner.test_operators import BOTH, Blur, assert_blurs, declare
def forbidden(*_, **__):
    raise AssertionError("something was timed")
subprocess.Popen = time.perf_counter = forbidden
X, Y = args = declare(Blur(), rows := te.var("rows"))
options = dict(formats={{X: BOTH, Y: BOTH}}, direct_io=True, profiles=[{{rows: (1, 2, 9)}}])
kernel = tuner.build(args, require_record=True, **options)
for batch in (1, 9):
    assert_blurs(kernel, batch)
assert (kernel.trace, repr(kernel.choices)) == {(kernel.trace, repr(kernel.choices))!r}
"""
    before, result = recorded(db), python(script)
    assert (result.returncode, result.stderr) == (0, "") and recorded(db) == before
    [choice] = kernel.choices
    assert choice[:4] == ("Blur", "1", {"size": 3}, "3 by 3") and choice.tactic in (1, 7)
    assert choice.formats == tuple(x.format for x in kernel.parameters)


def test_formats_are_enumerated_depth_first_and_each_question_is_asked_once():
    tuner.build(declare(Blur(log=(log := []))))
    questions = [tuple(call[1:]) for call in log if call[0] == "supports"]
    others = [
        "HWC",
        "DHWC",
        "CHW2",
        "CHW4",
        "CHW8",
        "CHW16",
        "CHW32",
        "HWC8",
        "HWC16",
        "DHWC8",
        "CDHW32",
    ]
    assert [formats for _, formats, _ in questions] == [
        ["LINEAR"],
        *(["LINEAR", name] for name in ["LINEAR", *others]),
        ["HWC"],
        *(["HWC", name] for name in ["LINEAR", *others]),
        *([name] for name in others[1:]),
    ]
    assert all(pos == len(formats) - 1 and inputs == 1 for pos, formats, inputs in questions)


def test_each_combination_is_configured_for_each_profile_and_then_asked_for_tactics_and_workspace():
    n = te.var("n")
    args = declare(Blur(log=(log := [])), n)
    tuner.build(args, profiles=[{n: (0, 1, 2)}, {n: (3, 8, 64)}])
    calls = [call for call in log if call[0] != "supports"]
    each = [
        [("configure", x), ("tactics", x), ("workspace", x, 1), ("workspace", x, 7)] for x in BOTH
    ]
    seen = [(x[0], x[1][0].format) if x[0] == "configure" else x for x in calls]
    assert seen == (each[0] + each[1]) * 2
    [source], [result] = calls[-4][1:]
    assert source == te.Descriptor(
        "X", "float32", "HWC", (-1, 5, 7, 10), (3, 5, 7, 10), (8, 5, 7, 10), (64, 5, 7, 10), False
    )
    assert (result.shape, result.max) == ((-1, 5, 5, 8), (64, 5, 5, 8))
    assert not hasattr(args[1].operator, "_axes")  # copies were configured


def test_the_callers_formats_come_first_and_with_direct_io_alone():
    X, Y = args = declare(Blur(log=(log := [])))
    kernel = tuner.build(args, formats={X: "HWC", Y: "HWC"}, direct_io=True)
    assert [call[2] for call in log if call[0] == "supports"] == [["HWC"], ["HWC", "HWC"]]
    assert kernel.parameters[0].shape == (2, 7, 10, 5) and not kernel.reformats
    assert_blurs(kernel)


class Anything(Twice):
    def __init__(self):
        self._asked, self._configured = [], []

    def supports_format_combination(self, pos, in_out, num_inputs):
        self._asked.append(pos)
        return True

    def configure(self, inputs, outputs):
        self._configured.append([(x.format, x.is_constant) for x in (*inputs, *outputs)])


@pytest.mark.parametrize("limit", [None, 1, 5])
def test_enumeration_stops_at_the_limit_and_leaves_constants_out(limit):
    operator, X = Anything(), te.placeholder((1, 2, 3, 4))
    operator.format_combination_limit = limit or operator.format_combination_limit
    Y = operator(X, te.ops.relu(np.ones((1, 2, 3, 4), "float32")))
    kernel = tuner.build([X, Y], formats={X: "CHW32", Y: "HWC16"})
    assert len(operator._configured) == (limit or 100) and set(operator._asked) == {0, 2}
    assert operator._configured[0] == [("CHW32", False), ("LINEAR", True), ("HWC16", False)]
    assert not kernel.reformats


def test_an_operator_that_refuses_only_at_the_end_is_not_asked_for_ever():
    class Late(Twice):
        def supports_format_combination(self, pos, in_out, num_inputs):
            return pos < num_inputs

    X = te.placeholder((1, 2, 3, 4))
    with pytest.raises(te.OperatorError, match=r"Late: .* 100,000 questions"):
        tuner.build([X, Late()(*[X] * 8)])


@pytest.mark.parametrize("kind", [Blur, NumpyBlur])
def test_a_format_that_the_operator_lacks_is_reformatted_and_reported_or_with_direct_io_refused(
    kind,
):
    X, Y = args = declare(kind())
    kernel = tuner.build(args, formats={X: "CHW4", Y: "HWC"})
    assert kernel.reformats == (("X", "CHW4", "HWC"),) and "reformats 'X' from CHW4 to HWC" in repr(
        kernel
    )
    assert_blurs(kernel)
    assert_blurs(out := tuner.build(args, formats={Y: "CHW8"}))
    assert out.reformats == (("Y", "LINEAR", "CHW8"),)
    with pytest.raises(te.OperatorError, match=r"Blur: .*'X' in CHW4, 'Y' in HWC.*direct I/O"):
        tuner.build(args, formats={X: "CHW4", Y: "HWC"}, direct_io=True)


def test_by_default_all_activations_share_a_format():
    X = te.placeholder((3, 2, 4), name="X")
    Y = Twice()(X)
    assert not tuner.build([X, Y], formats={X: "CHW2", Y: "CHW2"}, direct_io=True).reformats
    assert len(tuner.build([X, Y], formats={X: "CHW2", Y: "HWC"}).reformats) == 1


@pytest.mark.parametrize("kind", [Blur, NumpyBlur])
def test_the_printed_schedule_rebuilds_a_kernel_with_its_tactic_and_reformat(kind):
    X, Y = args = declare(kind(), n := te.var("n"))
    kernel = tuner.build(args, formats={X: "CHW4", Y: "HWC"}, profiles=[{n: (1, 2, 3)}])
    scope = {"te": te, "schedules": schedules, "Y": Y}
    exec(kernel.schedule, scope)
    assert targets.build(scope["s"], [X, scope["Y"]]).source("asm") == kernel.source("asm")


def test_an_external_kernel_gets_the_callers_own_buffers():
    class Watching(NumpyBlur):
        def by_windows(self, inputs, outputs, workspace):
            seen.extend(x.ctypes.data for x in (*inputs, *outputs))

    X, Y = args = declare(Watching(offered=[1]))
    seen, x, y = [], np.zeros((2, 7, 10, 5), "float32"), np.zeros((2, 5, 8, 5), "float32")
    tuner.build(args, formats={X: "HWC", Y: "HWC"}, direct_io=True)(x, y)
    assert seen == [x.ctypes.data, y.ctypes.data]


class Dawdling(NumpyBlur):
    """Slow, but for tactic 2 in HWC."""

    def by_windows(self, inputs, outputs, workspace):
        time.sleep(0.02)
        return super().by_windows(inputs, outputs, workspace)

    def in_two_passes(self, inputs, outputs, workspace):
        time.sleep(0 if self._axes == (1, 2) else 0.02)
        return super().in_two_passes(inputs, outputs, workspace)


def test_external_kernels_are_timed_in_every_format_reformats_included_and_found_by_cache_id(db):
    kernel = tuner.tune(declare(Dawdling()), trials=6)
    hwc = ("LINEAR->HWC", "HWC->LINEAR")
    assert set(timed_choices(db)) == {(n, *x) for n in (1, 2) for x in (("LINEAR",) * 2, hwc)}
    assert (kernel.choices[0].tactic, kernel.choices[0].formats) == (2, hwc)
    assert_blurs(kernel)
    assert tuner.build(declare(Dawdling()), require_record=True).choices == kernel.choices
    newer = Dawdling()
    newer.version = "2"
    for other, why in [
        (Dawdling(identity="b"), "cache IDs"),
        (newer, "versions"),
        (Dawdling(offered=[1]), "no longer offered"),
    ]:
        with pytest.raises(tuner.TuningError, match=f"a record is required, but .*{why}"):
            tuner.build(declare(other), require_record=True)
    with pytest.warns(tuner.TuningWarning, match="no longer offered.*tactic 2"):
        assert tuner.build(declare(Dawdling(offered=[1]))).choices[0].tactic == 1
    tuner.tune(declare(Dawdling(offered=[1])), trials=1)
    assert tuner.build(declare(Dawdling(offered=[1])), require_record=True).choices[0].tactic == 1


def test_without_a_cache_id_kernels_are_timed_on_every_build_and_never_recorded(db):
    args = declare(Dawdling(identity=None))
    assert "not recorded, since Dawdling has no cache ID" in tuner.tune(args, trials=4).origin
    kernel = tuner.build(args)
    assert (
        kernel.origin.startswith("timed now") and kernel.choices[0].tactic == 2 and not db.exists()
    )
    with pytest.raises(tuner.TuningError, match="no cache ID"):
        tuner.build(args, require_record=True)


def test_a_single_candidate_is_configured_but_not_timed(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    args = declare(operator := NumpyBlur(identity=None, offered=[2]))
    assert_blurs(tuner.build(args, direct_io=True))
    assert [call[0] for call in operator._log].count("configure") == 1


def test_identical_layers_are_timed_once(db):
    X = te.placeholder((1, 2, 9, 9))
    Y = te.ops.add(Blur()(te.ops.relu(X)), Blur()(te.ops.negative(X)))
    tuner.tune([X, Y], trials=4)
    with Database(db) as database:
        variants = [x for x in database.variants(database.records()[0]).values() if x.choices]
    assert {tuple(c.tactic for c in x.choices if c.tactic) for x in variants} == {(1, 1), (7, 7)}


def test_the_best_tactics_of_different_layers_are_put_together():
    X = te.placeholder((1, 2, 9, 9))
    Y = Dawdling(2)(Dawdling(3)(X))
    kernel = tuner.tune([X, Y], trials=8, formats={X: "HWC", Y: "HWC"}, direct_io=True)
    assert [choice.tactic for choice in kernel.choices] == [2, 2]


def test_the_promising_tactic_gets_most_of_the_budget(db):
    class Wasteful(Blur):
        def separable(self, x):
            y, k = self.formula(x), te.reduce_axis((0, 4096))
            return te.compute(y.shape, lambda *i: te.max(y[i] - k.astype("float32"), k))

    tuner.tune(declare(Wasteful()), trials=12)
    assert timed_choices(db) == {(1, "LINEAR", "LINEAR"): 11, (7, "LINEAR", "LINEAR"): 1}


@pytest.mark.parametrize("offered", [(1, 2), (2, 1)])
def test_a_tactic_that_disagrees_with_the_formula_is_never_chosen(offered, db):
    class Sloppy(NumpyBlur):
        def by_windows(self, inputs, outputs, workspace):
            outputs[0][...] = super().by_windows(inputs, outputs, workspace)
            outputs[0].flat[12345] += 0.01

    X = te.placeholder((1, 4, 80, 80))
    kernel = tuner.tune([X, Sloppy(offered=offered)(X)], trials=4, direct_io=True)
    assert kernel.choices[0].tactic == 2
    assert Counter(trial.status for trial in recorded(db)) == {"ok": 1, "wrong": 1}


def test_the_workspace_covers_the_whole_profile_and_a_tactic_over_the_limit_is_skipped():
    n = te.var("n")
    args, options = declare(NumpyBlur(offered=[2, 1]), n), {"profiles": [{n: (0, 1, 6)}]}
    kernel = tuner.build(args, **options)
    assert kernel.choices[0].tactic == 2 and kernel.workspace_bytes >= 6 * 5 * 7 * 10 * 4
    for batch in (0, 1, 6):
        assert_blurs(kernel, batch)
    assert tuner.build(args, workspace_limit=8000, **options).choices[0].tactic == 1
    with pytest.raises(tuner.TuningError, match=r"NumpyBlur needs 8400 bytes .* limit is 8000"):
        tuner.build(declare(NumpyBlur(offered=[2]), n), workspace_limit=8000, **options)
    assert_blurs(tuner.build(args), 50)  # with no profile, it grows with the size


def test_the_workspace_limit_binds_schedules_too():
    A, B = te.placeholder((256, 1024)), te.placeholder((512, 1024))
    args = [A, B, te.ops.matmul(A, B, transpose_b=True)]  # whose default packs an operand
    assert tuner.build(args).workspace_bytes > 20_000
    assert tuner.build(args, workspace_limit=20_000).workspace_bytes <= 20_000
    assert tuner.tune(args, trials=5, workspace_limit=20_000).workspace_bytes <= 20_000


class Extremes(te.Operator):
    """No formula: two outputs, from a kernel that takes only HWC."""

    def output_shapes(self, x):
        return [(x.shape[0], 1, *x.shape[2:])] * 2

    def output_types(self, x):
        return [x.dtype, "int64"]

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].format == "HWC"

    def run(self, inputs, outputs, workspace):
        return inputs[0].max(axis=-1, keepdims=True), inputs[0].argmax(axis=-1, keepdims=True)


def test_an_operator_may_have_a_kernel_in_place_of_a_formula():
    X, x = te.placeholder((te.var("n"), 5, 3, 4)), whole_numbers(2, 5, 3, 4)
    outputs, want = Extremes()(X), [x.max(1, keepdims=True), x.argmax(1, keepdims=True)]
    tuned = tuner.tune([X, *outputs], trials=2, inputs={X: x})
    for results in (te.evaluate(outputs, {X: x}), tuned(x)):
        for result, expected in zip(results, want, strict=True):
            assert_same(result, expected)
    assert len(tuned.reformats) == 3


def test_a_c_function_gets_inputs_outputs_workspace_and_sizes(tmp_path):
    source = """#include <stdint.h>
    void twice(const float *x, float *y, float *scratch, int64_t n) {
        for (int64_t i = 0; i < n; i++) scratch[i] = x[i], y[i] = x[i] + scratch[i]; }"""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "twice.so"]
    subprocess.run(command, input=source, text=True, check=True)

    class Native(Twice):
        def tactics(self, inputs, outputs):
            return [te.Tactic(-1, "C", kernel=ctypes.CDLL(tmp_path / "twice.so").twice)]

        def workspace_size(self, inputs, outputs, tactic):
            return 4 * inputs[0].max[0]

    X = te.placeholder((te.var("n"),))
    kernel = tuner.tune([X, Native()(X)], trials=1, profiles=[{"n": (1, 50, 100_000)}])
    assert_same(kernel(x := whole_numbers(100_000)), 2 * x)


def test_operators_mix_with_plain_formulas_and_scans():
    X, x = te.placeholder((2, 5, 7, 10)), whole_numbers(2, 5, 7, 10)
    B = Blur()(te.compute(X.shape, lambda *i: X[i] + 1))
    state, first = te.placeholder(B.shape), te.compute((1, *B.shape[1:]), lambda *i: B[i])
    total = te.scan(first, te.compute(B.shape, lambda t, *i: state(t - 1, *i) + B(t, *i)), state)
    Y = te.with_tactics(te.ops.relu(total), [7, 0])
    assert_same(tuner.build([X, Y])(x), np.maximum(blurred(x + 1).cumsum(axis=0), 0))


def offering(*tactics):
    return type("Broken", (Twice,), {"tactics": lambda self, inputs, outputs: tactics})


def overriding(**members):
    return type("Broken", (Twice,), members)


def same(x):
    return x


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (offering(te.Tactic(0, formula=same)), "tactic 0, which is reserved"),
        (offering(te.Tactic(3, formula=same), te.Tactic(3, kernel=same)), "tactic 3 twice"),
        (offering(te.Tactic(3)), "needs one function"),
        (offering(3), "expected a te.Tactic"),
        (
            offering(te.Tactic(3, formula=te.ops.transpose)),
            r"tactic 3 gives float32\[3, 2\], expected float32\[2, 3\]",
        ),
        (overriding(supports_format_combination=lambda *_: False), "supports no combination"),
        (overriding(workspace_size=lambda *_: -1), "workspace size is -1"),
        (overriding(format_combination_limit=0), "limit is 0"),
        (overriding(formula=lambda *_: []), "0 outputs"),
        (overriding(formula=lambda self, a, b: a), r"given 1 inputs, expected \(a, b\)"),
        (
            overriding(formula=lambda self, x: te.ops.add(x, te.placeholder((), name="stray"))),
            "reads 'stray'",
        ),
        (overriding(output_types=lambda *_: ["int8"]), r"gives float32\[2, 3\], expected int8"),
        (type("Broken", (te.Operator,), {}), "needs a formula"),
    ],
)
def test_a_breach_of_the_protocol_is_an_error(kind, message):
    X = te.placeholder((2, 3))
    with pytest.raises(te.OperatorError, match=f"Broken: .*{message}"):
        tuner.build([X, kind()(X)])


METHODS = "formula supports_format_combination configure tactics workspace_size cache_id metadata"


@pytest.mark.parametrize("method", [*METHODS.split(), "by_windows"])
def test_an_exception_aborts_the_build_with_the_operators_name_and_its_cause(method):
    def fail(*_):
        raise KeyError("the cause")

    with pytest.raises(
        te.OperatorError, match=r"Broken: .* raised KeyError: 'the cause'"
    ) as caught:
        tuner.tune(declare(type("Broken", (NumpyBlur,), {method: fail})()), trials=2)
    assert isinstance(caught.value.__cause__, KeyError)


def test_metadata_and_names_are_no_part_of_the_key():
    tuner.tune(declare(Blur()), trials=2)
    renamed = type("Renamed", (Blur,), {"metadata": lambda self: "something else"})
    assert tuner.build(declare(renamed()), require_record=True).choices[0].operator == "Renamed"


def test_a_tactic_whose_formula_has_changed_is_a_miss():
    class Only(Blur):
        def tactics(self, inputs, outputs):
            return super().tactics(inputs, outputs)[1:]

    tuner.tune(declare(Only()), trials=1)
    changed = type("Only", (Only,), {"separable": lambda self, x: te.ops.add(self.formula(x), 0)})
    with pytest.warns(tuner.TuningWarning, match="has changed"):
        assert_blurs(tuner.build(declare(changed())))


class Scaled(te.Operator):
    """A kernel and no formula, in one format."""

    def __init__(self, factor, only="LINEAR"):
        self.factor, self.only, self.name = factor, only, "scaled"

    def output_shapes(self, x):
        return [x.shape]

    def output_types(self, x):
        return [x.dtype]

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].format == self.only

    def workspace_size(self, inputs, outputs, tactic):
        return 4 * int(np.prod(inputs[0].max))

    def run(self, inputs, outputs, workspace):
        assert workspace.size >= inputs[0].nbytes
        return self.factor * inputs[0]


def test_changing_an_operator_leaves_its_earlier_outputs_as_they_were():
    X, operator, x = te.placeholder((3,), name="X"), Scaled(2), whole_numbers(3)
    A = operator(X)
    operator.factor = 3
    kernel = tuner.build([X, A, operator(X)])
    assert_same(np.stack(kernel(x)), np.stack([2 * x, 3 * x]))
    assert [choice.operator for choice in kernel.choices] == ["scaled"] * 2


def test_an_operator_whose_only_input_is_a_constant_gets_it_in_its_own_format():
    X, x = te.placeholder((1, 4, 4, 4), name="X"), whole_numbers(1, 4, 4, 4)
    assert_same(tuner.build([X, te.ops.add(Scaled(2, "HWC")(x), X)])(x), 3 * x)


def test_an_operator_with_no_formula_sees_numbers_although_its_extents_are_symbolic():
    n, x = te.var("n"), whole_numbers(2, 5, 7, 10)
    X, Y = args = declare(Scaled(2, "HWC"), n)
    assert_same(te.evaluate(Y, {X: x}), 2 * x)
    assert_same(targets.build(schedules.create_schedule(Y), args)(x), 2 * x)
    assert_same(tuner.tune(args, trials=1, profiles=[{n: (1, 2, 4)}])(x), 2 * x)


class Pair(te.Operator):
    def __init__(self, allowed):
        self.allowed = allowed

    def formula(self, x):
        return te.compute(x.shape, lambda *i: (x[i] + 1, 2 * x[i]), name="pair")

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].format in self.allowed


@pytest.mark.parametrize("allowed", [["HWC"], ["LINEAR", "HWC", "CHW8"]])
@pytest.mark.parametrize("names", [("HWC", "LINEAR"), ("LINEAR", "HWC"), ("HWC", "CHW8")])
def test_the_outputs_of_one_compute_may_differ_in_format(allowed, names):
    X, x = te.placeholder((2, 4, 4, 4), name="X"), whole_numbers(2, 4, 4, 4)
    outputs = Pair(allowed)(X)
    kernel = tuner.build([X, *outputs], formats={X: "HWC"} | dict(zip(outputs, names, strict=True)))
    source, *results = kernel.parameters
    for result, got, want in zip(results, kernel(source.pack(x)), [x + 1, 2 * x], strict=True):
        assert_same(result.unpack(got), want)
    assert tuple(result.format for result in results) == names


def test_by_default_a_vector_does_not_stand_in_the_way_of_a_format():
    X, B = te.placeholder((2, 3, 4, 5), name="X"), te.placeholder((3,), name="B")

    class Shift(te.Operator):
        def formula(self, x, b):
            return te.compute(x.shape, lambda n, c, h, w: x[n, c, h, w] + b[c])

    Y = Shift()(X, B)
    assert not tuner.build([X, B, Y], formats={X: "HWC", Y: "HWC"}, direct_io=True).reformats
