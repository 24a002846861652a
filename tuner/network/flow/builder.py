"""Declaring sizes that depend on data, branches and loops, among ordinary tensors.

What such a step gives is a new placeholder, or a new symbolic size, and later formulas use it like
any other. An extent on which two branches disagree becomes a new size. So does one that a loop's
body changes: the body is declared again with what has changed left open, until nothing more does.

    x: [1, 8]    the body gives [2, 8]    x: [n, 8]    the body gives [n + 1, 8]    which fits

That is the usual fixed point of a data-flow analysis. Extents that start equal and change alike
share their size.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import te
from te import ops
from te.arith import Index, Var, as_data
from te.errors import ModelError, UnsupportedError
from te.lang.expr import Size
from te.lang.indexing import as_extent, int_or_expr
from te.lang.profiles import OPEN, Profile, Range
from te.lang.relations import Relation
from te.lang.shapes import Sizes
from te.lang.tensor import Tensor
from te.ops.formulas import larger, tabulate
from tuner.network.flow.steps import Block, Step
from tuner.network.graph.constants import folded, scalar_of

# What schedules are chosen for, where nothing tells how large a size will be.
TYPICAL = 128
# A loop's body is declared about twice each time that the body around it is.
DEEPEST = 8


class Type(NamedTuple):
    """Of a tensor, or of the tensors in a sequence. An extent that may be anything is None.

    So are the extents as a whole for a tensor whose rank varies, or a sequence known to be empty.
    """

    dtype: str
    extents: tuple[Index | None, ...] | None
    is_sequence: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether a tensor's own shape can say all of it."""
        return self.extents is not None and not self.is_sequence

    def joined(self, other: Type, what: str) -> Type:
        """The narrowest that includes both."""
        if (self.dtype, self.is_sequence) != (other.dtype, other.is_sequence):
            raise ModelError(f"{what} is both {self} and {other}")
        if self.is_sequence and None in (self.extents, other.extents):
            return other if self.extents is None else self
        if self.extents is None or other.extents is None or len(self.extents) != len(other.extents):
            if self.is_sequence:
                raise UnsupportedError("a sequence of tensors that differ in rank")
            return self._replace(extents=None)
        pairs = zip(self.extents, other.extents, strict=True)
        return self._replace(extents=tuple(a if a == b else None for a, b in pairs))

    def __str__(self) -> str:
        return f"a sequence of {self.dtype}" if self.is_sequence else self.dtype


class Trip(NamedTuple):
    """What a loop's body gives. `rows` are stacked over all the trips."""

    condition: Tensor
    carried: Sequence[Tensor]
    rows: Sequence[Tensor] = ()


class Flow:
    """The steps that have been declared in the current block.

    `sizes` has a range for each new size, and `opt` gives typical values of all. `known` is
    for callers to remember what they have declared, and forgets it when the block ends. A value
    whose `Type` is not plain is a scalar placeholder.
    """

    def __init__(self, opt: Callable[[], Sizes]) -> None:
        self.steps: list[Step] = []
        self.sizes = Profile()
        self.depth = 0
        self._opt = opt
        self.known: dict[Hashable, Any] = {}
        self.parts: dict[Tensor, Sequence[Tensor]] = {}  # of the sequences for which that is known
        self._types: dict[Tensor, Type] = {}
        self._own: set[Var] = set()  # the sizes that the current block defines
        self._numbers = itertools.count()

    @property
    def is_empty(self) -> bool:
        return not (self.steps or self.parts)

    def size(self, count: Tensor, name: str, refusal: str = "", typical: int = TYPICAL) -> Any:
        """The size that is an integer's value. `refusal` has `{}` for one that is negative."""
        size = self._new_size(name, typical)
        self.steps.append(Step("size", [count], [size.var], {"refusal": refusal}))
        return size

    def check(self, holds: Tensor, refusal: str) -> None:
        self.steps.append(Step("check", [holds], [], {"refusal": refusal}))

    def relate(self, relation: Relation) -> None:
        """It is checked as soon as its sizes are known."""
        if relation.slack not in self.known:
            self.known[relation.slack] = relation
            sizes = sorted(relation.slack.variables, key=lambda var: var.name)
            slack, names = as_data(relation.slack, sizes), [var.name for var in sizes]
            fields = relation._replace(slack=slack)._asdict() | {"names": names}
            self.steps.append(Step("relation", sizes, [], fields))

    def typical(self, extent: Index) -> int:
        return max(extent.at(self._opt()) if extent.terms else extent.constant, 1)

    def type_of(self, value: Tensor) -> Type:
        return self._types.get(value) or Type(value.dtype, value.extents)

    def apply(
        self, kind: str, operands: Sequence[Tensor], result: Type, name: str, **attributes: Any
    ) -> Tensor:
        """The one result of a step."""
        return self._add(Step(kind, operands, [], attributes), [_Wanted(name, result)])[0]

    def sequence(self, parts: Sequence[Tensor], dtype: str, name: str) -> Tensor:
        """One of known tensors. It takes no step unless another step reads it."""
        common = Type(dtype, None, is_sequence=True)
        for part in parts:
            common = common.joined(Type(part.dtype, part.extents, True), f"'{name}'")
        [result], _ = self._new_values([_Wanted(name, common)])
        self.parts[result] = parts
        return result

    def branch(
        self,
        condition: Tensor,
        branches: Sequence[Callable[[], Sequence[Tensor]]],
        captured: Sequence[Tensor],
        names: Sequence[str],
    ) -> list[Tensor]:
        """The results of the first branch if the condition holds, and else of the second.

        `captured` has the tensors from around that they may read. One that is invalid at the shapes
        that it gets is an error only if it is taken.
        """
        blocks, found, errors = [], [], list[ModelError]()
        for declare in branches:
            with self._inside() as steps:
                results = []
                with self._deferring(errors):
                    results = self._as_operands(declare())
                    found.append(list(map(self._from_outside, names, results)))
            blocks.append(Block([], steps, results, captured))
        if not found:
            raise errors[0]
        wanted = list(map(_Wanted.joined, found[0], found[-1]))
        return self._add(Step("if", [condition], [], {}, blocks), wanted)

    def loop(
        self,
        count: Any,
        condition: Tensor | None,
        initial: Sequence[Tensor],
        body: Callable[[Tensor, Tensor, Sequence[Tensor]], Trip],
        captured: Sequence[Tensor],
        names: Sequence[str],
        place: str,
    ) -> list[Tensor]:
        """The carried values after the last trip, and then a stack of each of the trips' rows.

        `count` is an extent, a tensor or None. Without a `condition`, the body's is ignored. The
        body takes the number of the trip, the condition and the carried values.

        An inner loop may be invalid at first, as when it reads a sequence that the outer one has
        yet to fill. So unless it has rows, that is an error only if it makes a trip.
        """
        start = [full((), True, "bool") if condition is None else condition, *initial]
        labels = ["condition", *names]
        wanted = list(map(self._wanted, labels, start))
        while True:
            with self._inside() as steps:
                counter = _Wanted("trip", Type("int64", ()))
                (number, *state), steps[:] = self._new_values([counter, *wanted])
                trip, errors = Trip(state[0], state[1:]), list[ModelError]()
                with self._deferring(errors):
                    trip = body(number, state[0], state[1:])
                if errors and (self.depth == 1 or len(names) > len(initial)):
                    raise errors[0]
                ends = self._as_operands(
                    [ops.reshape(trip.condition, state[0].shape), *trip.carried]
                )
                wider = list(map(_Wanted.joined, wanted, map(self._from_outside, labels, ends)))
                rows = list(map(self._from_outside, names[len(initial) :], trip.rows))
            if _freedom(wider) == _freedom(wanted):
                break
            wanted = wider

        goes_on = trip.condition is state[0] or scalar_of(trip.condition)
        obeys = condition is not None and not (goes_on and scalar_of(condition))
        is_counted = not (obeys or count is None or isinstance(count, Tensor))
        length = as_extent(larger(count, 0), "a count") if is_counted else None
        if not isinstance(count, Tensor):
            count = full((), 2**63 - 1 if count is None else count, "int64")
        empties = [x.empty_stack() for x in rows]
        block = Block([number, *state], steps, [*ends, *trip.rows], captured)
        attributes = {"carried": len(initial), "obeys": obeys, "place": place}
        step = Step("loop", [count, *start, *empties], [], attributes, [block])
        return self._add(step, [*wanted[1:], *(x.stacked(length) for x in rows)])

    def _add(self, step: Step, wanted: Sequence[_Wanted]) -> list[Tensor]:
        operands, (results, extents) = self._as_operands(step.operands), self._new_values(wanted)
        self.steps += [step._replace(operands=operands, results=results), *extents]
        return results

    def _as_operands(self, values: Sequence[Tensor]) -> list[Tensor]:
        """A sequence of known tensors is put together where a step needs it."""
        return [
            self.apply("sequence", self.parts[x], self.type_of(x), x.name) if x in self.parts else x
            for x in values
        ]

    def _new_values(self, wanted: Sequence[_Wanted]) -> tuple[list[Tensor], list[Step]]:
        """Placeholders, whose names are no input's; and the steps that bind their new sizes."""
        values, steps, sizes = [], [], dict[Hashable, Size]()
        for name, kind, origins, typical in wanted:
            unique, shape, bound = f"{name}#{next(self._numbers)}", [], []
            for axis, extent in enumerate(() if kind.is_sequence else kind.extents or ()):
                origin = origins[axis] if origins else object()
                if extent is None and origin not in sizes:
                    guess = typical[axis] if typical and typical[axis] > 1 else TYPICAL
                    sizes[origin] = self._new_size(f"{name}.{axis}", guess)
                    bound.append((sizes[origin].var, axis))
                shape.append(sizes[origin] if extent is None else int_or_expr(extent))
            values.append(value := te.placeholder(shape, kind.dtype, unique))
            steps += [Step("extent", [value], [var], {"axis": axis}) for var, axis in bound]
            if not kind.is_plain:
                self._types[value] = kind
        return values, steps

    def _new_size(self, name: str, typical: int) -> Size:
        size = te.var(name)
        self._own.add(size.var)
        self.sizes[size.var] = Range(0, max(typical, 2), OPEN)  # at 1, it would be squeezed
        return size

    def _wanted(self, name: str, value: Tensor) -> _Wanted:
        return _Wanted(
            name, self.type_of(value), value.extents, [*map(self.typical, value.extents)]
        )

    def _from_outside(self, name: str, value: Tensor) -> _Wanted:
        """What is known of it where the current block's own sizes have no meaning."""
        inside = self.type_of(value)
        extents = inside.extents and tuple(
            x if x is not None and self._own.isdisjoint(x.variables) else None
            for x in inside.extents
        )
        return self._wanted(name, value)._replace(type=inside._replace(extents=extents))

    @contextmanager
    def _deferring(self, errors: list[ModelError]) -> Iterator[None]:
        """If what is declared in here is invalid, it becomes a step that says so when it runs."""
        before = len(self.steps)
        try:
            yield
        except UnsupportedError:
            raise
        except ModelError as error:
            errors.append(error)
            del self.steps[before:]
            self.check(full((), False, "bool"), str(error))

    @contextmanager
    def _inside(self) -> Iterator[list[Step]]:
        if self.depth == DEEPEST:
            raise UnsupportedError(f"branches and loops that nest more than {DEEPEST} deep")
        around = self.steps, self.known, self._own, self.depth
        self.steps, self.known, self._own, self.depth = [], dict(self.known), set(), self.depth + 1
        try:
            yield self.steps
        finally:
            self.steps, self.known, self._own, self.depth = around


class _Wanted(NamedTuple):
    """A value to declare. Open extents that have equal `origins` are equal, and share a size."""

    name: str
    type: Type
    origins: Sequence[Hashable] = ()
    typical: Sequence[int] = ()

    def joined(self, other: _Wanted) -> _Wanted:
        return _Wanted(
            self.name,
            self.type.joined(other.type, f"'{self.name}'"),
            list(zip(self.origins, other.origins, strict=False)),
            list(map(max, self.typical, other.typical)),
        )

    def stacked(self, length: Index | None) -> _Wanted:
        extents = (length, *(self.type.extents or ()))
        origins, typical = ["trips", *self.origins], [TYPICAL, *self.typical]
        return _Wanted(self.name, self.type._replace(extents=extents), origins, typical)

    def empty_stack(self) -> Tensor:
        if not self.type.is_plain:
            raise UnsupportedError("a scan output that is a sequence, or whose rank varies")
        shape = [0 if x is None else int_or_expr(x) for x in self.type.extents or ()]
        return full((0, *shape), 0, self.type.dtype)


def _freedom(wanted: Sequence[_Wanted]) -> tuple[list[Type], int]:
    """The types, and how many sizes they take."""
    pairs = (
        x for value in wanted for x in zip(value.type.extents or (), value.origins, strict=False)
    )
    return [x.type for x in wanted], len({origin for extent, origin in pairs if extent is None})


def full(shape: Sequence[Any], value: Any, dtype: str) -> Tensor:
    """A constant, unless it depends on sizes."""
    result = tabulate(shape, lambda *_: te.const(value, dtype), "filled")
    return (folded([], [result]) or [result])[0]
