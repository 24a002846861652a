"""The statements of a reduction, and where its partial results live.

Partial results move inwards as far as the loop order lets them, and each level is optional:

    the stage's buffer, or a scratch one if the formula does more after reducing
      a tile of registers, across the reduction loops that have only a small tile inside them
        one register per lane, if the vectorized loop is itself a reduction

If a GPU's threads share a reduce axis, each has partial results of its own until the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from schedules.lower.build import block, choose, is_zero, when
from schedules.lower.ir import REGISTER, AllReduce, Assign, Buffer, Load, Stmt, Value
from schedules.lower.nests import Decorator, Loop, wrap
from schedules.state import BOUND, THREADS, LoopKind
from te import dtypes
from te.arith import ONE, ZERO, Index

# Any larger tile would not fit the registers of any CPU.
_MAX_TILE_ROWS = 32
_MAX_TILE_BYTES = 2048
_MAX_UNROLLED_ROWS = 1024

Elements = Sequence[Load]


@dataclass(frozen=True)
class Reduction:
    """A reduction over a stage's loop variables, at one of its elements."""

    name: str
    targets: Elements
    identity: Sequence[Value]
    sources: Sequence[Value]
    where: Value
    combine: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
    finish: Callable[[Sequence[Value]], Sequence[Value]] | None
    decorator: Decorator

    def statement(self, loops: Sequence[Loop], guards: Sequence[Index]) -> Stmt:
        """The whole of it, for the loops from `first_reduction_loop` on."""
        return _Builder(self, loops, guards).build()


def first_reduction_loop(loops: Sequence[Loop]) -> int:
    """Where partial results begin to exist. That is never inside a vector or an intrinsic."""
    inside = (
        n for n, x in enumerate(loops) if x.reduces or x.tensorized or x.kind is LoopKind.VECTORIZED
    )
    return next(inside, len(loops))


class _Builder:
    def __init__(
        self, reduction: Reduction, loops: Sequence[Loop], guards: Sequence[Index]
    ) -> None:
        self.r = reduction
        self.tile = next((n for n in range(len(loops) or 1) if self._is_tile(loops[n:])), None)
        self.loops = list(loops)
        if self.tile is not None:
            # Registers have no addresses, so the loops over them must be unrolled.
            self.loops[self.tile :] = [
                replace(loop, kind=LoopKind.UNROLLED) if _is_serial_spatial(loop) else loop
                for loop in loops[self.tile :]
            ]
        self.guards = guards

    def build(self) -> Stmt:
        r, loops = self.r, self.loops
        # A loop of one iteration is no loop, and leaves its thread index to others.
        shared = (loop.kind for loop in loops if loop.reduces and loop.extent != ONE)
        threads = frozenset(shared).intersection(THREADS)
        if r.finish is None and self.tile != 0 and not threads:
            return self._blocked(r.targets)
        totals, buffers = self._scratch(
            "sum", _spatial(loops), REGISTER if self.tile == 0 else "local"
        )
        if self.tile == 0 or threads:
            fill = [self._each(loops, totals, r.identity), self._accumulate(loops, totals)]
        else:
            fill = [self._blocked(totals)]
        if threads:
            # The lanes of a vector take turns, since every thread must make the same shuffles.
            each = [
                replace(x, kind=LoopKind.UNROLLED) if x.kind is LoopKind.VECTORIZED else x
                for x in _spatial(loops)
            ]
            fill.append(wrap(each, [], AllReduce(tuple(totals), r.combine, threads)))
        return block(
            [*fill, self._each(loops, r.targets, r.finish(totals) if r.finish else totals)], buffers
        )

    def _blocked(self, totals: Elements) -> Stmt:
        """Reduce into memory, through a register tile if there is one."""
        r, loops = self.r, self.loops
        if self.tile is None:
            return block([self._each(loops, totals, r.identity), self._accumulate(loops, totals)])
        outer, inner = loops[: self.tile], loops[self.tile :]
        tile, buffers = self._scratch("tile", _spatial(inner), REGISTER)
        load, before = self._each(inner, tile, totals, reloads=totals is r.targets), []
        steps = [loop for loop in outer if loop.reduces]
        if all(loop.extent.low > 0 for loop in steps):
            first = is_zero(sum((loop.index for loop in steps), ZERO))
            load = when(first, self._each(inner, tile, r.identity), load)
        else:
            before = [self._each(loops, totals, r.identity)]
        body = block(
            [load, self._accumulate(inner, tile), self._each(inner, totals, tile)], buffers
        )
        return block([*before, wrap(outer, self._guards(outer, inner), body, r.decorator)])

    def _accumulate(self, loops: Sequence[Loop], totals: Elements) -> Stmt:
        r = self.r
        if not (loops and loops[-1].reduces and loops[-1].kind is LoopKind.VECTORIZED):
            merged = zip(r.combine(totals, r.sources), totals, strict=True)
            update = Assign(tuple(totals), tuple(choose(r.where, new, old) for new, old in merged))
            return wrap(loops, self._guards(loops), update, r.decorator)
        terms = [
            choose(r.where, x, neutral) for x, neutral in zip(r.sources, r.identity, strict=True)
        ]
        every_lane = [*_spatial(loops), loops[-1]]
        if sum(loop.reduces for loop in loops) == 1 or not self._fits(every_lane):
            update = Assign(tuple(totals), tuple(r.combine(totals, terms)))
            return wrap(loops, self._guards(loops), update, r.decorator)
        lanes, buffers = self._scratch("lanes", every_lane, REGISTER)
        guards = self._guards(_spatial(loops), [loop for loop in loops if loop.reduces])
        update = Assign(tuple(lanes), tuple(r.combine(lanes, terms)))
        body = [
            wrap(every_lane, guards, Assign(tuple(lanes), tuple(r.identity))),
            wrap(loops, self._guards(loops), update, r.decorator),
            wrap(every_lane, guards, Assign(tuple(totals), tuple(r.combine(totals, lanes)))),
        ]
        return block(body, buffers)

    def _each(
        self,
        loops: Sequence[Loop],
        targets: Elements,
        values: Sequence[Value],
        reloads: bool = False,
    ) -> Stmt:
        """An assignment at each element that `loops` cover."""
        guards = self._guards(_spatial(loops), [loop for loop in loops if loop.reduces])
        return wrap(_spatial(loops), guards, Assign(tuple(targets), tuple(values), reloads))

    def _guards(self, loops: Sequence[Loop], absent: Sequence[Loop] = ()) -> list[Index]:
        """The guards that depend on some of `loops`, and on none of those that are `absent`."""
        present, missing = {loop.var for loop in loops}, {loop.var for loop in absent}
        return [x for x in self.guards if x.variables & present and not x.variables & missing]

    def _scratch(
        self, role: str, loops: Sequence[Loop], scope: str
    ) -> tuple[Elements, list[Buffer]]:
        loops = [loop for loop in loops if loop.extent.value != 1]
        shape, indices = [loop.extent for loop in loops], [loop.index for loop in loops]
        buffers = [
            Buffer.dense(f"{self.r.name}.{role}", x.dtype, shape, scope) for x in self.r.identity
        ]
        return [Load(buffer, indices) for buffer in buffers], buffers

    def _is_tile(self, loops: Sequence[Loop]) -> bool:
        # Unrolling a loop that has a whole reduction loop inside would copy that loop for no gain.
        inside = itertools.dropwhile(lambda loop: not _is_serial_spatial(loop), loops)
        if any(x.reduces and x.kind is LoopKind.SERIAL and x.extent != ONE for x in inside):
            return False
        unrolled = [x for x in loops if x.kind is LoopKind.UNROLLED or _is_serial_spatial(x)]
        return (
            (not loops or (loops[0].reduces and not loops[0].tensorized))
            and self._fits(_spatial(loops))
            and math.prod(loop.extent.high for loop in unrolled) <= _MAX_UNROLLED_ROWS
        )

    def _fits(self, loops: Sequence[Loop]) -> bool:
        if any(loop.extent.terms or loop.kind in (LoopKind.PARALLEL, *BOUND) for loop in loops):
            return False
        rows = math.prod(int(x.extent) for x in loops if x.kind is not LoopKind.VECTORIZED)
        element_bytes = sum(dtypes.size_of(x.dtype) for x in self.r.identity)
        size = element_bytes * math.prod(int(loop.extent) for loop in loops)
        return rows <= _MAX_TILE_ROWS and size <= _MAX_TILE_BYTES


def _spatial(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if not loop.reduces]


def _is_serial_spatial(loop: Loop) -> bool:
    return loop.kind is LoopKind.SERIAL and not loop.reduces and loop.extent != ONE
