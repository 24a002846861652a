"""A model's state: the outputs of one run that are inputs of the next."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from te.arith import Index
from te.errors import ModelError
from te.lang.tensor import Tensor
from tuner.errors import TuningError


class Carried(NamedTuple):
    """An input and the output that it becomes, by their positions among those."""

    input: int
    output: int
    axis: int | None = None
    """Along which it is appended to in place, if it is."""


class State(NamedTuple):
    """`extents` has each input's, in the sizes that the model's relations have left."""

    carried: Sequence[Carried] = ()
    extents: Sequence[Sequence[Index]] = ()

    @property
    def caches(self) -> list[Carried]:
        return [x for x in self.carried if x.axis is not None]


NO_STATE = State()


class Ends(NamedTuple):
    """A model's inputs or its outputs."""

    role: str
    tensors: Sequence[Tensor]
    names: Sequence[str]

    def position(self, key: object) -> int:
        pairs = enumerate(zip(self.tensors, self.names, strict=True))
        found = [n for n, (x, name) in pairs if key is x or (isinstance(key, str) and key == name)]
        if len(found) != 1:
            raise TuningError(
                f"state= names {key!r}, which is not exactly one of the {self.role}s {self.names}"
            )
        return found[0]


def state_of(named: Mapping[Any, Any], inputs: Ends, outputs: Ends) -> State:
    """From `compile_model`'s argument."""
    pairs = [pair for item in named.items() for pair in _expanded(*item, inputs.names)]
    carried = sorted(Carried(inputs.position(x), outputs.position(y)) for x, y in pairs)
    for side, ends in enumerate([inputs, outputs]):
        for position, count in Counter((x.input, x.output)[side] for x in carried).most_common(1):
            if count > 1:
                raise TuningError(
                    f"state= names the {ends.role} '{ends.names[position]}' {count} times"
                )
    for n, m, _ in carried:
        _check(inputs.tensors[n], outputs.tensors[m], outputs.names[m])
    return State(carried, [x.extents for x in inputs.tensors]) if carried else NO_STATE


def _expanded(source: object, target: object, names: Sequence[str]) -> list[tuple[object, object]]:
    """A `*` in the input's name stands for any text, and in the output's for the same text."""
    if not isinstance(source, str) or source in names or source.count("*") != 1:
        return [(source, target)]
    pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))), re.DOTALL)
    found = filter(None, map(pattern.fullmatch, names))
    return [(x[0], str(target).replace("*", x[1])) for x in found] or [(source, target)]


def _check(before: Tensor, after: Tensor, name: str) -> None:
    extents = zip(before.extents, after.extents, strict=False)
    differs = any(a != b and not (a.terms or b.terms) for a, b in extents)
    if differs or (before.dtype, before.ndim) != (after.dtype, after.ndim):
        raise ModelError(
            f"output '{name}' is {after.dtype}{list(after.shape)}, so it cannot be the next run's "
            f"'{before.name}', which is {before.dtype}{list(before.shape)}"
        )
