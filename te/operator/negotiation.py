"""Asking an operator what it offers: combinations of formats, then tactics and their workspaces.

An operator does not list its combinations, which may be exponentially many. It answers whether one
more tensor may have a format, given those before it, and a depth-first search does the rest. For
one whose input and output are both LINEAR or both HWC:

    (LINEAR,)?  yes    (LINEAR, LINEAR)?  yes: a combination    (LINEAR, HWC)?  no    ...
    (HWC,)?     yes    (HWC, LINEAR)?     no                    (HWC, HWC)?     yes: another
    (CHW2,)?    no, so nothing that begins with it is asked

For each combination a copy of the operator is then configured, and asked for its tactics. The
questions are those that TensorRT asks of a plugin (`IPluginV3OneBuild`).
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from te.arith import Index
from te.errors import DeclarationError, FormatsRefused, OperatorError
from te.lang import Tensor
from te.lang.formats import LINEAR, formats_of_rank
from te.lang.indexing import as_extent
from te.lang.profiles import Profile
from te.operator.definition import Application, Definition, Descriptor, Tactic, blamed, overrides

Formats = tuple[str, ...]

# An operator that accepts everything until its last position could be asked exponentially often.
_MAX_QUESTIONS = 100_000


@dataclass(frozen=True, eq=False)
class Offer:
    """A tactic of a configured operator, with the format of each input and output."""

    operator: Definition
    formats: Formats
    tactic: Tactic
    workspace: Index

    @property
    def is_external(self) -> bool:
        return self.tactic.kernel is not None


class Negotiation:
    """One application of an operator, in one profile or none."""

    def __init__(
        self, application: Application, constants: Collection[Tensor], profile: Profile | None
    ) -> None:
        self._operator = application.operator
        self._tensors = (*application.inputs, *application.outputs)
        self._num_inputs = len(application.inputs)
        # An operator's only data is no weight, and has to come in a format that it supports.
        weights = () if all(x in constants for x in application.inputs) else constants
        self._descriptors = [
            _describe(tensor, profile, is_constant=pos < self._num_inputs and tensor in weights)
            for pos, tensor in enumerate(self._tensors)
        ]
        self._answers: dict[Formats, bool] = {}

    def combinations(
        self, callers: Mapping[Tensor, Sequence[str]], direct_io: bool = False
    ) -> list[Formats]:
        """The supported combinations, up to the operator's limit.

        `callers` has the formats that are allowed for the kernel's arguments. They are tried
        first, so that the limit never cuts them off, and with `direct_io` they alone are tried.
        """
        anything = [formats_of_rank(tensor.ndim) for tensor in self._tensors]
        rounds = [
            [callers.get(tensor, [LINEAR]) for tensor in self._tensors],
            [callers.get(x, every) for x, every in zip(self._tensors, anything, strict=True)],
            *([] if direct_io else [anything]),
        ]
        if self._operator._ignores_formats:  # then no reformat can gain anything
            del rounds[1:]
        with blamed(self._operator.name, "format_combination_limit"):
            limit = self._operator.format_combination_limit
            if not isinstance(limit, Integral) or limit < 1:
                raise DeclarationError(f"its combination limit is {limit!r}, expected 1 or more")
        found: dict[Formats, None] = {}
        for formats in itertools.chain.from_iterable(map(self._depth_first, rounds)):
            found[formats] = None
            if len(found) == limit:
                break
        if found:
            return list(found)
        given = [f"'{x.name}' in {' or '.join(callers[x])}" for x in self._tensors if x in callers]
        why = f" with {', '.join(given)}, and direct I/O forbids a reformat" if direct_io else ""
        types = ", ".join(tensor.dtype for tensor in self._tensors)
        raise FormatsRefused(
            f"{self._operator.name}: it supports no combination of formats for ({types}){why}"
        )

    def supports(self, formats: Formats) -> bool:
        return any(True for _ in self._depth_first([[name] for name in formats]))

    def offers(self, formats: Formats) -> list[Offer]:
        """Configure a copy of the operator, then ask it for tactics and their workspaces."""
        everything = self._in(formats)
        sides = everything[: self._num_inputs], everything[self._num_inputs :]
        with blamed(self._operator.name, "configure"):
            operator = copy.copy(self._operator)
            operator.configure(*sides)
        with blamed(operator.name, "tactics"):
            tactics = _checked(list(operator.tactics(*sides))) or [_default_tactic(operator)]
        with blamed(operator.name, "workspace_size"):
            sizes = [_checked_bytes(operator.workspace_size(*sides, x.id)) for x in tactics]
        return [Offer(operator, formats, *pair) for pair in zip(tactics, sizes, strict=True)]

    def _depth_first(self, candidates: Sequence[Sequence[str]]) -> Iterator[Formats]:
        pending: list[Formats] = [()]
        while pending:
            if not self._accepts(formats := pending.pop()):
                continue
            if len(formats) == len(candidates):
                yield formats
                continue
            pos = len(formats)
            names = [LINEAR] if self._descriptors[pos].is_constant else candidates[pos]
            pending += [(*formats, name) for name in reversed(names)]

    def _accepts(self, formats: Formats) -> bool:
        """Whether the last of these may follow the others. Nothing is asked twice."""
        pos = len(formats) - 1
        if not formats or self._descriptors[pos].is_constant:
            return True
        if formats not in self._answers:
            if len(self._answers) == _MAX_QUESTIONS:
                raise OperatorError(
                    f"{self._operator.name}: its combinations were not found in "
                    f"{_MAX_QUESTIONS:,} questions; refuse a format at the first position possible"
                )
            with blamed(self._operator.name, "supports_format_combination"):
                ask = self._operator.supports_format_combination
                self._answers[formats] = bool(ask(pos, self._in(formats), self._num_inputs))
        return self._answers[formats]

    def _in(self, formats: Formats) -> tuple[Descriptor, ...]:
        pairs = zip(self._descriptors, formats, strict=False)
        return tuple(x if x.format == name else replace(x, format=name) for x, name in pairs)


def unsuitable_algorithms(application: Application) -> frozenset[str]:
    with blamed(application.operator.name, "unsuitable_algorithms"):
        return frozenset(application.operator.unsuitable_algorithms(*application.inputs))


def _describe(tensor: Tensor, profile: Profile | None, is_constant: bool) -> Descriptor:
    shape = tuple(-1 if extent.terms else extent.constant for extent in tensor.extents)
    least = usual = most = tensor.shape
    if profile:
        ranges = [profile.range_of(extent) for extent in tensor.extents]
        least, usual, most = (tuple(bounds[n] for bounds in ranges) for n in range(3))
    return Descriptor(tensor.name, tensor.dtype, LINEAR, shape, least, usual, most, is_constant)


def _default_tactic(operator: Definition) -> Tactic:
    if overrides(operator, "formula"):
        return Tactic(0, "default", formula=operator.formula)
    if not overrides(operator, "run"):
        raise DeclarationError("it needs a formula, a tactic or a run method")
    return Tactic(0, "default", kernel=operator.run)


def _checked(tactics: list[Tactic]) -> list[Tactic]:
    for n, tactic in enumerate(tactics):
        if not isinstance(tactic, Tactic) or type(tactic.id) is not int:
            raise DeclarationError(f"it offers {tactic!r}, expected a te.Tactic with an int id")
        if tactic.id == 0:
            raise DeclarationError("it offers tactic 0, which is reserved for the default")
        if tactic.id in (other.id for other in tactics[:n]):
            raise DeclarationError(f"it offers tactic {tactic.id} twice, expected distinct ids")
        functions = [x for x in (tactic.formula, tactic.kernel) if x is not None]
        if len(functions) != 1 or not callable(functions[0]):
            raise DeclarationError(f"tactic {tactic.id} needs one function: formula= or kernel=")
    return tactics


def _checked_bytes(size: object) -> Index:
    extent = as_extent(size, "its workspace size")  # type: ignore[arg-type]
    if extent.high < 0:
        raise DeclarationError(f"its workspace size is {size}, expected 0 or more")
    return extent
