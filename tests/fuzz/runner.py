"""One case, from its seed to its verdict."""

import random
import traceback
from dataclasses import dataclass, field

import numpy as np

import schedules
import te
from schedules import ScheduleError
from schedules.lower.passes import unrolled_size
from schedules.schedule import graph_of, schedule_source
from targets.target import parse_target
from te import dtypes
from te.evaluator import Reference, formula_at
from te.evaluator.arithmetic import distance
from te.printer import Names, declaration_source
from te.shapes import concrete_shape
from tests.fuzz import executors
from tests.fuzz.accesses import check_accesses
from tests.fuzz.programs import draw_program
from tests.fuzz.steps import Inapplicable, Picker, draw_step

# Larger kernels show nothing new, and take long to compile.
MAX_STATEMENTS = 150


@dataclass
class Outcome:
    """`changed` names the primitives that changed the lowered code of a kernel with elements."""

    seed: int
    ran: bool = False
    accepted: int = 0
    refused: int = 0
    changed: set = field(default_factory=set)
    failure: str | None = None


class Case:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.outcome = Outcome(seed)
        self.program = self.schedule = self.target = None

    def run(self):
        """The outcome, which holds any failure with the source that reproduces it."""
        try:
            self.draw()
            check_trace(self.schedule, self.program.outputs)
            self._check_kernel()
        except Exception:
            self.outcome.failure = f"{self.source()}\n{traceback.format_exc()}"
        return self.outcome

    def draw(self):
        self.program = draw_program(self.rng)
        self.target = executors.draw_target(self.rng)
        self.schedule = schedules.create_schedule(self.program.outputs)
        code = str(schedules.lower(self.schedule, self.program.arguments))
        attempts = self.rng.randint(4, 26)
        for n in range(attempts):
            step = draw_step(self.rng, n / (attempts - 1))
            if (lowered := self._attempt(step)) is not None:
                self.outcome.accepted += 1
                if lowered != code:
                    self.outcome.changed.add(step.__name__)
                code = lowered

    def source(self):
        lines = [f"# seed {self.outcome.seed}, for {self.target!r}"]
        if self.schedule:
            names = Names()
            lines.append(declaration_source(self.program.arguments, names))
            lines.append(schedule_source(self.schedule, names))
            lines.append(
                f"args = [{', '.join(names.of(x, x.name) for x in self.program.arguments)}]"
            )
            lines += [f"# called with {sizes}" for sizes, _ in self.program.calls if sizes]
        return "\n".join(lines)

    def _attempt(self, step):
        """The lowered code after a step. One that only lowering refuses is taken back."""
        trace, state = self.schedule.to_json(), _snapshot(self.schedule)
        try:
            step(Picker(self.rng, self.schedule))
        except (ScheduleError, Inapplicable) as error:
            self.outcome.refused += isinstance(error, ScheduleError)
            unchanged = self.schedule.to_json() == trace and _snapshot(self.schedule) == state
            assert unchanged, f"a refused {step.__name__} changed the schedule"
            return None
        try:
            lowered = schedules.lower(self.schedule, self.program.arguments)
            if unrolled_size(lowered.prepare) + unrolled_size(lowered.body) <= MAX_STATEMENTS:
                return str(lowered)
        except ScheduleError:
            self.outcome.refused += 1
        self.schedule = schedules.replay(self.program.outputs, trace)
        return None

    def _check_kernel(self):
        changed, self.outcome.changed = self.outcome.changed, set()
        try:
            kernel, execute = executors.build(self.schedule, self.program.arguments, self.target)
        except ScheduleError:
            return
        lowered = schedules.lower(
            self.schedule,
            self.program.arguments,
            until="unroll_loops",
            vector_bytes=parse_target(self.target).vector_bytes,
        )
        for sizes, inputs in self.program.calls:
            check_accesses(lowered, sizes)
            if check_call(self.schedule, kernel, inputs, sizes, execute):
                self.outcome.changed = changed
        self.outcome.ran = True


def check_trace(schedule, outputs):
    """Both the JSON and the Python of a schedule rebuild it."""
    trace = schedule.to_json()
    assert schedules.replay(outputs, trace).to_json() == trace, "replay gave another trace"
    names, firsts = Names(), dict.fromkeys(x.op.output(0) for x in outputs)
    scope = {"te": te, "schedules": schedules} | {names.of(x, x.name): x for x in firsts}
    exec(schedule.to_python(), scope)
    assert scope["s"].to_json() == trace, "the printed Python gave another trace"


def check_call(schedule, kernel, inputs, sizes, execute=executors.run_natively):
    """Compare one call with the evaluator, and return the number of elements compared."""
    tensors = [x.tensor for x in kernel.parameters]
    outputs = [x for x in tensors if x not in inputs]
    logical = inputs | dict(zip(outputs, te.evaluate(outputs, inputs), strict=True))
    reference = Reference(outputs, inputs)
    arrays, expected = [], []
    for tensor in tensors:
        stage, array = graph_of(schedule).find(tensor.op), logical[tensor]
        bounds = array, np.zeros(array.shape)
        if tensor in outputs and tensor.dtype in dtypes.FLOATS and array.size:
            bounds = [x.reshape(array.shape) for x in reference.at(tensor, np.arange(array.size))]
        array, *bounds = (_stored(x, stage and stage.layout, sizes) for x in (array, *bounds))
        arrays.append(array)
        expected.append(bounds)
    for results in execute(kernel, arrays):
        for tensor, got, (want, tolerance) in zip(tensors, results, expected, strict=True):
            _compare(tensor, got, want, tolerance)
    return sum(logical[x].size for x in outputs)


def _compare(tensor, got, want, tolerance):
    if tensor.dtype == "bool":
        got, want = got.view(np.uint8), want.view(np.uint8)
    elif tensor.dtype in dtypes.FLOATS:
        got, want = got.astype(np.float64), want.astype(np.float64)
    if wrong := np.argwhere(~(distance(got, want) <= tolerance)).tolist():
        at = tuple(wrong[0])
        raise AssertionError(
            f"{tensor.name}{list(at)} is {got[at]}, not {want[at]} within {tolerance[at]}"
        )


def _stored(array, layout, sizes):
    """An array in a layout, with zeros as padding. The map is evaluated as it was written."""
    if layout is None:
        return array
    array = _stored(array, layout.earlier, sizes)
    stored = np.zeros(concrete_shape([x.extent for x in layout.stored_axes], sizes), array.dtype)
    grid = dict(zip(layout.axes, np.indices(array.shape), strict=True))
    stored[tuple(formula_at(index, grid) for index in layout.mapping)] = array
    return stored


def _snapshot(schedule):
    """Every field of every stage, by identity, since `==` on axes builds a formula."""

    def frozen(value):
        if isinstance(value, dict):
            return frozen(list(value.items()))
        if isinstance(value, list | tuple):
            return list(map(frozen, value))
        return value if isinstance(value, int | str) else id(value)

    return [frozen(vars(stage)) for stage in graph_of(schedule).stages]
