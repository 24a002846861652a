"""One case, from its seed to its verdict."""

import functools
import itertools
import math
import operator
import random
import traceback
from dataclasses import dataclass, field

import numpy as np

import schedules
import te
from schedules import ScheduleError
from schedules.lower import ir
from schedules.lower.passes import unrolled_size
from schedules.schedule import graph_of, schedule_source
from targets.cuda.compilation import checked_source
from targets.target import parse_target
from te.evaluator import Reference
from te.evaluator.arithmetic import distance
from te.lang import dtypes
from te.lang.intrinsic import TensorIntrin
from te.lang.meaning import formula_at
from te.lang.printer import Names, declaration_source
from te.lang.shapes import concrete_shape
from te.lang.tensor import ExternOp, ScanOp
from tests.fuzz import aarch64, executors
from tests.fuzz.accesses import check_accesses
from tests.fuzz.arrangements import check_arrangements
from tests.fuzz.gpu_steps import GPU_STEPS
from tests.fuzz.programs import draw_program
from tests.fuzz.steps import STEPS, Inapplicable, Picker, draw_step
from tuner.space import DerivedSpace

# Larger kernels show nothing new, and take long to compile.
MAX_STATEMENTS = 150
PROGRAM_FEATURES = ("scan", "extern", "symbolic sizes")
FEATURES = (*PROGRAM_FEATURES, "view", "run-time stride", "update in place")
GPU_FEATURES = ("scan", "symbolic sizes", "barrier", "shuffle", "wide copy", "tuner's space")
# Of the cases for a GPU, so many take a point of the tuner's space in place of random steps.
TUNERS_SHARE = 0.3


@dataclass
class Outcome:
    """`changed` names the primitives that changed the lowered code of a kernel with elements.

    A step is `accepted`, `refused` by its primitive, or else taken back: `unlowerable` if only
    lowering refused it, and `oversized` if it made more than `MAX_STATEMENTS`.
    """

    seed: int
    target: str | None = None
    ran: bool = False
    is_the_tuners: bool = False
    accepted: int = 0
    refused: int = 0
    unlowerable: int = 0
    oversized: int = 0
    features: set = field(default_factory=set)
    changed: set = field(default_factory=set)
    failure: str | None = None


class Case:
    draw_program = staticmethod(draw_program)
    workspace_limit = math.inf  # of the tuner's space

    def __init__(self, seed, target=None):
        """`target` replaces the one that the seed would draw."""
        self.rng = random.Random(seed)
        self.target, self.may_call_python = executors.draw_target(self.rng)
        if target:
            self.target, self.may_call_python = target, not aarch64.is_emulated(target)
        self.on_gpu = executors.is_gpu(self.target)
        self.may_call_python &= not self.on_gpu
        self.outcome = Outcome(seed, self.target)
        self.program = self.schedule = None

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
        self.program = self.draw_program(self.rng, self.may_call_python)
        self.schedule = schedules.create_schedule(self.program.outputs)
        if self.takes_the_tuners() and self._sample_the_tuners_space():
            return
        code = _printer(self._lowered())
        attempts, changed = self.rng.randint(4, 26), self.outcome.changed
        for n in range(attempts):
            step = draw_step(self.rng, n / (attempts - 1), self.schedule, self.steps())
            if (lowered := self._attempt(step)) is not None:
                self.outcome.accepted += 1
                before, code = code, _printer(lowered)
                if step.__name__ not in changed and code() != before():
                    changed.add(step.__name__)

    def steps(self):
        return steps_for(self.target)

    def takes_the_tuners(self):
        return self.on_gpu and self.rng.random() < TUNERS_SHARE

    def points_of(self, space):
        return space.sample(200, np.random.default_rng(self.rng.getrandbits(32)))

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

    def _lowered(self):
        if self.on_gpu:  # where the device has its say too
            return checked_source(self.schedule, self.program.arguments, parse_target(self.target))[
                0
            ]
        return schedules.lower(self.schedule, self.program.arguments)

    def _sample_the_tuners_space(self):
        """Whether a point was found that the device accepts."""
        plain, sizes = self.schedule, dict.fromkeys(self.program.calls[0][0], 19)
        space = DerivedSpace(
            self.program.outputs,
            plain.to_json(),
            parse_target(self.target),
            sizes,
            self.workspace_limit,
        )
        points = self.points_of(space)
        for point in self.rng.sample(list(points), min(len(points), 8)):
            try:
                self.schedule = space.schedule(point)
                if unrolled_size(self._lowered().body) <= 4 * MAX_STATEMENTS:
                    self.outcome.is_the_tuners = True
                    return True
            except ScheduleError:
                self.outcome.unlowerable += 1
        self.schedule = plain
        return False

    def _attempt(self, step):
        """The lowered program after a step, or None if the schedule is as it was."""
        start = trace = self.schedule.to_json()
        state = _snapshot(self.schedule)
        try:
            for _ in step(Picker(self.rng, self.schedule)) or ():
                trace, state = self.schedule.to_json(), _snapshot(self.schedule)
        except (ScheduleError, Inapplicable) as error:
            self.outcome.refused += isinstance(error, ScheduleError)
            unchanged = self.schedule.to_json() == trace and _are_same(
                _snapshot(self.schedule), state
            )
            assert unchanged, f"a refused {step.__name__} changed the schedule"
            if trace == start:
                return None
        else:
            try:
                lowered = self._lowered()
                if unrolled_size(lowered.prepare) + unrolled_size(lowered.body) <= MAX_STATEMENTS:
                    return lowered
                self.outcome.oversized += 1
            except ScheduleError:
                self.outcome.unlowerable += 1
        self.schedule = schedules.replay(self.program.outputs, start)
        return None

    def _check_kernel(self):
        changed, self.outcome.changed = self.outcome.changed, set()
        try:
            built = executors.build(self.schedule, self.program.arguments, self.target)
        except ScheduleError:
            return
        if not _calls_an_intrinsic(built.program):  # then only its splits changed the code
            changed.discard("tensorize")
        arranged = set()
        for sizes, inputs in self.program.calls:
            if not self.on_gpu:
                check_accesses(built.program, sizes)
            if check_call(built, inputs, sizes):
                self.outcome.changed = changed
                self.outcome.features = _features(built)
                self.outcome.features |= {"tuner's space"} if self.outcome.is_the_tuners else set()
            if not self.on_gpu and not aarch64.is_emulated(self.target):
                arrays = _arguments(built, inputs, sizes)
                arranged |= check_arrangements(built.kernel, arrays, self.rng)
        self.outcome.features |= arranged
        self.outcome.ran = True


def _printer(program):
    return functools.cache(program.__str__)


def _calls_an_intrinsic(program):
    statements = [*ir.statements(program.prepare), *ir.statements(program.body)]
    return any(isinstance(x, ir.Invoke) and isinstance(x.callee, TensorIntrin) for x in statements)


def _features(built):
    kinds = {type(op) for op in built.graph.declared}
    present = ScanOp in kinds, ExternOp in kinds, built.program.sizes
    found = set(itertools.compress(PROGRAM_FEATURES, present))
    if any(x.attachment and isinstance(x.op, ScanOp) for x in built.graph.stages):
        found.add("attached scan")
    if any(
        x.op.reduce_axis and x.formula.reduction.reducer.name == "online"
        for x in built.graph.stages
    ):
        found.add("online merge")
    if any(x.name.endswith(".words") for x in built.graph.stages):
        found.add("words")
    if executors.is_gpu(built.kernel.target):
        marks = {"__syncthreads": "barrier", "tw::shuffle": "shuffle", "tw::copy": "wide copy"}
        marks |= dict.fromkeys(["tw::atomic_", "tw::replace"], "atomic")
        found |= {name for mark, name in marks.items() if mark in built.kernel.source()}
    return found


def steps_for(target):
    return GPU_STEPS if executors.is_gpu(target) else STEPS


def check_trace(schedule, outputs):
    """Both the JSON and the Python of a schedule rebuild it."""
    trace = schedule.to_json()
    assert schedules.replay(outputs, trace).to_json() == trace, "replay gave another trace"
    names, firsts = Names(), dict.fromkeys(x.op.output(0) for x in outputs)
    scope = {"te": te, "schedules": schedules} | {names.of(x, x.name): x for x in firsts}
    exec(schedule.to_python(), scope)
    assert scope["s"].to_json() == trace, "the printed Python gave another trace"


def check_call(built, inputs, sizes):
    """Compare one call with the evaluator, and return the number of elements compared."""
    tensors = [x.tensor for x in built.kernel.parameters]
    outputs = [x for x in tensors if x not in inputs]
    logical = inputs | dict(zip(outputs, te.evaluate(outputs, inputs), strict=True))
    reference = Reference(outputs, inputs)
    arrays, expected = [], []
    for tensor in tensors:
        stage, array = built.graph.find(tensor.op), logical[tensor]
        bounds = array, np.zeros(array.shape)
        if tensor in outputs and tensor.dtype in dtypes.FLOATS and array.size:
            bounds = [x.reshape(array.shape) for x in reference.at(tensor, np.arange(array.size))]
        array, *bounds = (_stored(x, stage and stage.layout, sizes) for x in (array, *bounds))
        arrays.append(array)
        expected.append(bounds)
    for results in built.run(arrays, sizes):
        for tensor, got, (want, tolerance) in zip(tensors, results, expected, strict=True):
            _compare(tensor, got, want, tolerance)
    return sum(logical[x].size for x in outputs)


def _arguments(built, inputs, sizes):
    """The inputs in their layouts, and room for the outputs."""
    arrays = []
    for x in built.kernel.parameters:
        stage = built.graph.find(x.tensor.op)
        empty = np.zeros(concrete_shape(x.tensor.extents, sizes), dtypes.to_numpy(x.dtype))
        arrays.append(_stored(inputs.get(x.tensor, empty), stage and stage.layout, sizes))
    return arrays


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
    """Every field of every stage, and what each list or dict holds. Nothing else is mutable."""
    found = []
    for stage in graph_of(schedule).stages:
        for value in vars(stage).values():
            found.append(value)
            if isinstance(value, list | dict):
                found += value
            if isinstance(value, dict):
                found += value.values()
    return found


def _are_same(a, b):
    """By identity, since `==` on axes builds a formula."""
    return len(a) == len(b) and all(map(operator.is_, a, b))
