"""A sequence of kernels on a CPU, with no Python between them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from targets.llvm import runtime
from targets.llvm.description import CpuDescription
from targets.llvm.kernel import CpuKernel, Entry, LoadedCall
from targets.llvm.runtime import Argument
from targets.llvm.specializations import Arrangement, BoundCode
from targets.routes import Route
from targets.sequence import KernelSequence
from targets.steps import Place, Routine
from te.lang.dtypes import Array
from te.lang.shapes import Sizes

_IN_ARENA, _ABSOLUTE = -1, -2
# A status tells the step from that step's own status.
_STATUSES = 1 << 12
_CLOCK = 2  # its word in the table


class CpuSequence(KernelSequence, CpuKernel):
    def __init__(self, cpu: CpuDescription, routine: Routine, target: str, name: str) -> None:
        self._tables: dict[Route, _Table] = {}
        super().__init__(cpu, routine, target, name)

    def _entry(
        self,
        arguments: Sequence[Argument],
        sizes: Sizes,
        arrangement: Arrangement,
        clock: Array | None = None,
    ) -> Entry | None:
        table, others = self._table(sizes), {}
        for n, (call, code, _) in enumerate(table.calls if arrangement.strides else ()):
            strides = tuple(
                (own, axis, stride)
                for position, axis, stride in arrangement.strides
                for own, place in enumerate(call.places)
                if place.region == position
            )
            if strides:
                if (bound := code.bound(Arrangement(strides), call.own_sizes(sizes))) is None:
                    return None
                others[n] = bound
        words, arena, owned = table.filled(sizes, others)
        words[_CLOCK] = 0 if clock is None else clock.ctypes.data
        run = runtime.sequence_entry_point(arguments, words, owned, arena)
        return Entry(run, functools.partial(table.check, others))

    def _table(self, sizes: Sizes) -> _Table:
        if (route := self._router.route(sizes)) not in self._tables:
            calls = [self._loaded[id(call)] for call in route.calls]
            self._tables[route] = _Table(route, calls, len(self.parameters))
        return self._tables[route]

    def _overwrites(self, source: int, target: int) -> bool:
        """The proof is for one schedule, and any later step might read the input."""
        return False

    def _timed(self, arrays: Sequence[Any], repeats: int) -> list[list[float]]:
        plan, ready = self._prepare(arrays, copies_small=False)
        clock = np.zeros((len(self._routine.steps) + 1, 2), np.int64)
        entry = self._entry(plan.arguments, plan.sizes, self._arrangement(ready), clock)
        assert entry  # as the plan was made
        rounds = []
        for _ in range(repeats):
            entry.check(entry.run(*ready))
            rounds.append((np.diff(clock, axis=0) @ [1, 1e-9]).tolist())
        return rounds


class _Table:
    """What sequence.ll reads for one route, with blanks for the words that depend on the sizes."""

    def __init__(self, route: Route, calls: Sequence[LoadedCall], argument_count: int) -> None:
        self.calls = calls
        self._route = route
        most_buffers = max((len(x.call.places) + len(x.buffers) for x in calls), default=0)
        words = [len(calls), most_buffers, 0]
        blanks: list[tuple[int, int, int]] = []  # the word, a region, and a number to add to it

        def add_blank(place: Place) -> None:
            blanks.append((len(words), place.region, route.numbers[place.start]))
            words.append(0)

        rows = []
        for n, (call, code, buffers) in enumerate(calls):
            rows.append(len(words))
            words += [code.dense.address, 0]
            add_blank(call.workspace)
            words += [n * _STATUSES, len(call.places) + len(buffers)]
            for place in call.places:
                words.append(place.region if place.region < argument_count else _IN_ARENA)
                add_blank(place)
            words += [word for x in buffers for word in (_ABSOLUTE, x.ctypes.data)]
        for row, (call, _, _) in zip(rows, calls, strict=True):  # the sizes follow the last step
            words[row + 1] = 8 * len(words)
            for var in call.code.sizes:
                add_blank(Place(0, call.sizes[var].index))
        self._words, self._rows = np.array(words, np.int64), np.array(rows, np.int64)
        self._blanks = np.array(blanks, np.int64).reshape(-1, 3).T.copy()

    def filled(
        self, sizes: Sizes, others: Mapping[int, BoundCode]
    ) -> tuple[Array, int, list[Array]]:
        """The words, the arena's bytes, and what they point at. Some steps run `others`' code."""
        values, starts, arena = self._route.arena(sizes)
        if max(arena, *values) >= runtime.MOST_BYTES:
            raise MemoryError(runtime.NO_MEMORY)
        words, (at, regions, numbers) = self._words.copy(), self._blanks
        words[at] = np.array(starts)[regions] + np.array(values)[numbers]
        words[self._rows + 1] += words.ctypes.data
        owned = [np.array(code.sizes, np.int64) for code in others.values()]
        for (n, code), own in zip(others.items(), owned, strict=True):
            words[self._rows[n] : self._rows[n] + 2] = code.executable.address, own.ctypes.data
        return words, arena, owned

    def check(self, others: Mapping[int, BoundCode], status: int) -> None:
        n, own = divmod(status, _STATUSES) if status > 0 else (0, status)
        (others[n].executable if n in others else self.calls[n].code.dense).check(own)
