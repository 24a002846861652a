"""Replacing a stage's innermost loops with an intrinsic whose pattern they match.

    pattern   c[i] += a[k] * b[i, k]                            i < 8, k < 2
    loops     D[8 * io + ii] += U[k] * V[8 * io + ii, k]        ii < 8, k < 2
    call      intrinsic(&U[0], &V[8 * io, 0], &D[8 * io], stride of V)

The pattern's axes are paired with the loops in order, and both formulas are translated to values.
The two trees must then be alike, but for the order of commutative operands. Each pair of loads must
differ by an origin and strides that stay the same throughout the loops, and those are what the call
passes. Afterwards a whole tile is one call, and a tile that an edge cuts short keeps its loops.

The primitive is TVM's tensorization (Chen et al., OSDI 2018).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from schedules.errors import ScheduleError
from schedules.lower import ir
from schedules.lower.build import all_of, conjuncts, holds_throughout, when
from schedules.lower.ir import Stmt, Value
from schedules.lower.nest.loops import Loop
from schedules.lower.nest.translate import Translator
from schedules.state import Graph, StageState
from schedules.words import DOTS
from te.arith import ONE, ZERO, Index, Var
from te.lang.expr import Op
from te.lang.intrinsic import TensorIntrin

_COMMUTATIVE = {Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE}
_COMMUTATIVE |= {op for op, dot in DOTS.items() if dot.left == dot.right}

# Where a tensor of the pattern lies: a buffer, the offset of its first element, and its strides.
Binding = tuple[ir.Buffer, Index, tuple[Index, ...]]


def tensorize(stage: StageState, loops: Sequence[Loop], nest: Stmt) -> Stmt:
    """`nest` runs `loops` around one assignment. It stays, for tiles that an edge cuts short."""
    if nest is ir.NOTHING:
        return nest
    matcher = PatternMatcher(stage, loops)
    tests: list[Value] = []
    inner = nest
    while isinstance(inner, ir.For | ir.If):
        tests += conjuncts(inner.condition) if isinstance(inner, ir.If) else ()
        inner = inner.body if isinstance(inner, ir.For) else inner.then
    assert isinstance(inner, ir.Assign)
    is_whole = all_of(holds_throughout(test, matcher.running) for test in tests)
    return when(is_whole, matcher.call(inner), nest)


class PatternMatcher:
    """Compares the tensorized `loops` of a stage with its intrinsic, or another `form` of it."""

    def __init__(
        self, stage: StageState, loops: Sequence[Loop], form: TensorIntrin | None = None
    ) -> None:
        assert stage.intrinsic
        self.stage = stage
        self.axis, self.intrinsic = stage.intrinsic[0], form or stage.intrinsic[1]
        self.running = {loop.var for loop in loops}
        pattern = self.intrinsic.op
        self.values: dict[Var, Index] = {x.var: x.start for x in pattern.axis + pattern.reduce_axis}
        for axes, reduces in ((pattern.axis, False), (pattern.reduce_axis, True)):
            ours = [loop for loop in loops if loop.reduces == reduces and loop.extent != ONE]
            theirs = [axis for axis in axes if axis.extent != ONE]
            has, needs = ([x.extent for x in side] for side in (ours, theirs))
            if has != needs:
                kind = "reduction" if reduces else "spatial"
                why = f"its {kind} loops have the extents {has}, and the pattern's have {needs}"
                self._refuse(why)
            self.values |= {x.var: x.start + y.index for x, y in zip(theirs, ours, strict=True)}

    def call(self, assignment: ir.Assign) -> ir.Invoke:
        """The call that does what the loops do around an assignment."""
        pattern = self.intrinsic.op
        translator = Translator(Graph([pattern]))
        element = [self.values[axis.var] for axis in pattern.axis]
        target = ir.Load(translator.whole(pattern.output(0)), element)
        if pattern.reduction is None:
            [value] = translator.translate(pattern.name, pattern.body, self.values)
        else:
            reducer = pattern.reduction.reducer
            [term] = translator.translate(pattern.name, pattern.reduction.sources, self.values)
            [value] = translator.combine(reducer, [target], [term])
        if len(assignment.targets) != 1:
            self._refuse("it has several outputs")
        bound = self._match(target, assignment.targets[0], {})
        bound = bound and self._match(value, assignment.values[0], bound)
        if not bound:
            self._refuse(
                f"its formula is not the pattern, {pattern.body[0]}, in the same dtypes and over "
                "tiles whose last dimension is contiguous"
            )
        places = [bound[translator.whole(x)] for x in (*pattern.input_tensors, pattern.output(0))]
        arguments: list[Value] = [
            ir.Load(x, [ZERO] * (len(x.shape) - 1) + [at] if x.shape else []) for x, at, _ in places
        ]
        arguments += [ir.Position(stride) for *_, strides in places for stride in strides[:-1]]
        return ir.Invoke(self.intrinsic, tuple(arguments), self.stage.position)

    def _match(
        self, pattern: Value, actual: Value, bound: dict[ir.Buffer, Binding]
    ) -> dict[ir.Buffer, Binding] | None:
        if type(pattern) is not type(actual) or pattern.dtype != actual.dtype:
            return None
        match pattern, actual:
            case ir.Load(), ir.Load():
                binding = self._bind(pattern, actual)
                if binding is None or bound.get(pattern.buffer, binding) != binding:
                    return None
                return bound | {pattern.buffer: binding}
            case ir.Literal(number=a), ir.Literal(number=b):
                return bound if repr(a) == repr(b) else None
            case ((ir.Position() | ir.Predicate() as x), (ir.Position() | ir.Predicate() as y)):
                return bound if x.index == y.index else None
            case ir.Apply(op=op), ir.Apply(op=same) if op is same:
                for step in (1, -1) if op in _COMMUTATIVE else (1,):
                    result: dict[ir.Buffer, Binding] | None = bound
                    for pair in zip(pattern.operands, actual.operands[::step], strict=True):
                        result = result and self._match(*pair, result)
                    if result:
                        return result
        return None

    def _bind(self, pattern: ir.Load, actual: ir.Load) -> Binding | None:
        """The strides and the origin for which the two are the same element in every iteration."""
        offset = actual.offset
        strides, origin = [], offset
        for n, index in enumerate(pattern.indices):
            others = {var for m, x in enumerate(pattern.indices) if m != n for var in x.variables}
            own = [var for var in index.variables - others if index.stride(var) == 1]
            if n == len(pattern.indices) - 1 or not own:
                stride = pattern.buffer.strides[n]
            else:
                stride = offset.substitute({own[0]: own[0].index + 1}) - offset
            strides.append(stride)
            origin -= index * stride
        moves = any(not x.variables.isdisjoint(self.running) for x in (origin, *strides))
        if moves or actual.buffer.strides[-1:] not in ((), (ONE,)):
            return None
        return actual.buffer, origin, tuple(strides)

    def _refuse(self, why: str) -> NoReturn:
        raise ScheduleError(
            f"cannot tensorize axis '{self.axis.name}' of '{self.stage.name}' with "
            f"'{self.intrinsic.name}': {why}."
        )
