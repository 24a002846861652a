"""The primitives that act on one stage. Each one checks, then edits, then records itself.

A primitive builds no loops. It edits the stage's `StageState`, which lowering reads, and appends a
`Step` to the trace. All its checks come first, so that a refused call changes nothing.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from schedules.errors import ScheduleError
from schedules.layout import Layout, format_of
from schedules.state import (
    BLOCKS,
    SCOPES,
    THREADS,
    Alignment,
    Attachment,
    Fuse,
    Graph,
    LoopKind,
    PrefetchRequest,
    Split,
    StageState,
    position_of,
    split_extents,
    takes_atomic_updates,
)
from schedules.trace import AxisRef, IndexMap, Step
from te.arith import ZERO, Index, product
from te.lang.expr import Axis, Const, Expr, as_expr
from te.lang.formats import LINEAR
from te.lang.intrinsic import TensorIntrin
from te.lang.laws import laws_of
from te.lang.tensor import ComputeOp, Operation, ScanOp, Tensor, axes_of
from te.lang.threads import ThreadAxis

# TVM's pragmas for its own unroller and thread pool.
_IDLE_PRAGMAS = (
    "unroll_explicit",
    "parallel_launch_point",
    "parallel_stride_pattern",
    "parallel_barrier_when_finish",
)
_PRAGMAS = ("auto_unroll_max_step", "unroll", "vectorize", *_IDLE_PRAGMAS)
_ONE_BUFFER = "a stage slides through one buffer, or takes turns among several. Choose one of them"
_MOST_STAGES = 8
_VERBS = {
    LoopKind.REVERSED: "reverse",
    LoopKind.UNROLLED: "unroll",
    LoopKind.VECTORIZED: "vectorize",
    LoopKind.PARALLEL: "parallelize",
}


class Axes(tuple[Axis, ...]):
    """A tuple that finds axes by identity, since `==` between two of them is a formula."""

    def __contains__(self, axis: object) -> bool:
        return any(axis is loop for loop in self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(map(id, self)) == list(map(id, other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def index(self, axis: Any, *bounds: Any) -> int:
        return tuple(map(id, self)).index(id(axis), *bounds)


class Stage:
    """The loops and the storage of one tensor: `s[T]`.

    A primitive refuses an axis that is not one of the stage's current loops, and a stage that has
    no loops: a placeholder, a constant, an extern, a scan or an inlined stage.

    Split and fuse first. A loop takes one of the marks `vectorize`, `unroll`, `parallel`, `bind`
    and `reverse`, and once it has a mark, a pragma or a prefetch it can no longer be replaced.

    A stage *cannot move* if it is an output, has no formula, or is a direct input or result of a
    scan or an extern. It stays whole, at the root; `Schedule.cache_read` and `Schedule.cache_write`
    give a copy that can. A scan itself can be attached, but not moved in any other way.

    Examples:
        >>> A = te.placeholder((10,), name="A")
        >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
        >>> s = schedules.create_schedule(B)
        >>> outer, inner = s[B].split(B.op.axis[0], 4)
        >>> s[B].vectorize(inner)
        >>> s[B]
        Stage('B', loops=[io, ii])
    """

    def __init__(self, state: StageState, graph: Graph, steps: list[Step]) -> None:
        self._state = state
        self._graph = graph
        self._steps = steps

    @property
    def op(self) -> Operation:
        """The stage's operation as it now stands, after any caching or `rfactor`.

        Its `axis` and `reduce_axis` are the ones to schedule, where those have replaced the
        tensor's own.
        """
        return self._state.op

    @property
    def leaf_iter_vars(self) -> tuple[Axis, ...]:
        """The current loops, outermost first, as a tuple whose `in` and `index` go by identity."""
        return Axes(self._state.loops)

    def __repr__(self) -> str:
        return f"Stage({self._state.name!r}, loops={self._state.loops})"

    def split(
        self,
        parent: Axis,
        factor: int | None = None,
        nparts: int | None = None,
        disable_predication: bool = False,
    ) -> tuple[Axis, Axis]:
        """Split a loop in two. The factor need not divide the extent.

        ```text
        for i in range(10):   ->   for io in range(3):
            B[i] = ...                 for ii in range(min(4, 10 - 4 * io)):
                                           B[4 * io + ii] = ...
        ```

        A stage that is attached to the loop goes to the inner half, and so runs as often as before.

        Args:
            parent: The loop to split.
            factor: The extent of the inner loop.
            nparts: The extent of the outer loop, in place of `factor`.
            disable_predication: Accepted for TVM's sake. A guard stays wherever one is needed.

        Returns:
            The outer loop and the inner one.

        Raises:
            ScheduleError: If both or neither of `factor` and `nparts` is given, if it is not a
                whole number from 1 to 2³¹ − 1, or if the loop is marked.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> outer, inner = s[B].split(B.op.axis[0], factor=4)
            >>> outer.extent, inner.extent
            (3, 4)
        """
        self._check_untouched("split", parent, attached_can_move=True)
        if (factor is None) == (nparts is None):
            self._refuse("split", parent, "give either factor= or nparts=")
        if factor is not None:
            size = {"factor": (factor := self._count("split", parent, "factor", factor))}
        else:
            size = {"nparts": (nparts := self._count("split", parent, "nparts", nparts))}
        outer_extent, inner_extent = split_extents(parent.extent, factor, nparts)
        outer = self._new_axis(f"{parent.name}o", outer_extent, parent.is_reduction)
        inner = self._new_axis(f"{parent.name}i", inner_extent, parent.is_reduction)
        self._state.relations.append(Split(parent, outer, inner, factor, nparts))
        at = self._position(parent)
        self._state.loops[at : at + 1] = outer, inner
        self._state.move_attached(parent, inner)
        self._record("split", parent, results=[outer, inner], **size)
        return outer, inner

    def tile(
        self, x_parent: Axis, y_parent: Axis, x_factor: int, y_factor: int
    ) -> tuple[Axis, Axis, Axis, Axis]:
        """Split two loops and put both outer halves first, so that the inner ones walk a tile.

        ```text
        for i in range(6):       ->   for io in range(3):
            for j in range(8):            for jo in range(2):
                                              for ii in range(2):
                                                  for ji in range(4):
        ```

        Args:
            x_parent: The first loop.
            y_parent: The second loop.
            x_factor: The tile's extent along the first.
            y_factor: The tile's extent along the second.

        Returns:
            The four loops in their new order: x outer, y outer, x inner, y inner.

        Raises:
            ScheduleError: If `split` would refuse either loop, or if they are the same.

        Examples:
            >>> B = te.compute((6, 8), lambda i, j: i + j, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].tile(*B.op.axis, 2, 4)
            (io, jo, ii, ji)
        """
        for axis, factor in ((x_parent, x_factor), (y_parent, y_factor)):
            self._check_untouched("tile", axis, attached_can_move=True)
            self._count("tile", axis, "factor", factor)
        if x_parent is y_parent:
            self._refuse("tile", x_parent, "it was given twice")
        (xo, xi), (yo, yi) = self.split(x_parent, x_factor), self.split(y_parent, y_factor)
        self.reorder(xo, yo, xi, yi)
        return xo, yo, xi, yi

    def fuse(self, *args: Axis) -> Axis:
        """Merge neighbouring loops into one, often so that there is enough to share among threads.

        ```text
        for i in range(6):       ->   for i_j in range(48):
            for j in range(8):            B[i_j // 8, i_j % 8] = ...
                B[i, j] = ...
        ```

        Args:
            *args: The loops, outermost first. With none, a loop of one iteration is put outermost.

        Returns:
            The new loop.

        Raises:
            ScheduleError: If the loops are not neighbours in this order, if they mix spatial and
                reduce axes, if one is marked, or if a stage is attached to any but the last.

        Examples:
            >>> B = te.compute((6, 8), lambda i, j: i + j, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].fuse(*B.op.axis).extent
            48
        """
        for axis in args:
            self._check_untouched("fuse", axis, attached_can_move=axis is args[-1])
        self._check_has_loops("fuse the loops of")
        at = self._position(args[0]) if args else 0
        for n, axis in enumerate(args):
            if self._position(axis) != at + n:
                why = f"it does not come right after '{args[n - 1].name}'; reorder the loops first"
                self._refuse("fuse", axis, why)
            if axis.is_reduction != args[0].is_reduction:
                why = (
                    f"one of it and '{args[0].name}' is a reduction and the other is not. "
                    "Use s.rfactor to turn part of the reduction into a spatial axis"
                )
                self._refuse("fuse", axis, why)
        if len(args) == 1:
            return args[0]
        name = "_".join(axis.name for axis in args)
        fused = self._new_axis(
            name if 0 < len(name) <= 16 else "fused",
            product(axis.extent for axis in args),
            any(axis.is_reduction for axis in args),
        )
        self._state.relations.append(Fuse(args, fused))
        self._state.loops[at : at + len(args)] = [fused]
        if args:
            self._state.move_attached(args[-1], fused)
        self._record("fuse", *args, results=[fused])
        return fused

    def reorder(self, *args: Axis) -> None:
        """Put loops in a new order, in the places that they now hold between them.

        ```text
        for i in range(6):       ->   for j in range(8):
            for j in range(8):            for i in range(6):
        ```

        Any order is legal. Spatial loops that end up inside a reduction loop keep their partial
        results in registers, if they form a small tile.

        Args:
            *args: Some or all of the loops, outermost first. The others stay where they are.

        Raises:
            ScheduleError: If a loop is given twice.

        Examples:
            >>> B = te.compute((6, 8), lambda i, j: i + j, name="B")
            >>> s = schedules.create_schedule(B)
            >>> i, j = B.op.axis
            >>> s[B].reorder(j, i)
            >>> s[B].leaf_iter_vars
            (j, i)
        """
        for n, axis in enumerate(args):
            self._check_loop("reorder", axis)
            if any(axis is earlier for earlier in args[:n]):
                self._refuse("reorder", axis, "it was given twice")
        loops = list(self._state.loops)
        for place, axis in zip(sorted(map(self._position, args)), args, strict=True):
            loops[place] = axis
        self._state.loops = loops
        self._record("reorder", *args)

    def vectorize(self, var: Axis) -> None:
        """Run a loop's iterations as the lanes of vectors. Any extent and any position will do.

        ```text
        for i in range(6):       ->   for j in range(8):
            for j in range(8):            for i in vectorized(6):
        ```

        Lowering moves the loop innermost, cuts it to the width of the registers, and masks what is
        left over. On a reduce axis each lane keeps its own partial result, and a tie in a
        `te.comm_reducer` goes to the term that it would without lanes. On a GPU the mark widens
        loads and stores.

        Args:
            var: The loop.

        Raises:
            ScheduleError: If the loop has another mark, if the stage has another vectorized loop or
                is tensorized, or if it is a reduce axis of a `te.comm_reducer` that needs its terms
                in order for more than ties, or if that axis has a symbolic extent.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].vectorize(B.op.axis[0])
            >>> schedules.lower(s, [A, B])
            def kernel(A: float32[10], B: float32[10]):
                for i in vectorized(10):
                    B[i] = A[i] * 2.0
        """
        self._check_unmarked(LoopKind.VECTORIZED, var)
        state = self._state
        if state.intrinsic:
            self._refuse("vectorize", var, "its innermost loops are tensorized")
        for other, kind in state.kinds.items():
            if kind is LoopKind.VECTORIZED and other is not var:
                why = f"'{other.name}' is vectorized already. Fuse the two, or unroll one of them"
                self._refuse("vectorize", var, why)
        reduction = state.formula.reduction
        if var.is_reduction and reduction is not None and not reduction.reducer.plain:
            if not laws_of(reduction).interleaves:
                why = (
                    f"the result of '{reduction.reducer.name}' depends on the order of its terms. "
                    "Split the axis, s.rfactor the outer half, and vectorize that"
                )
                self._refuse("vectorize", var, why)
            if var.extent.terms:
                why = f"its extent, {var.extent}, is not a constant. Split it first"
                self._refuse("vectorize", var, why)
        self._mark("vectorize", var, LoopKind.VECTORIZED)

    def unroll(self, var: Axis) -> None:
        """Repeat a loop's body once for each iteration.

        ```text
        for i in range(2):   ->   B[0] = A[0] * 2
            B[i] = A[i] * 2       B[1] = A[1] * 2
        ```

        Args:
            var: The loop.

        Raises:
            ScheduleError: If the loop has another mark. At lowering, if its extent is not a
                constant, or it comes to more than 8,192 statements.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].unroll(s[B].split(B.op.axis[0], 2)[1])
            >>> schedules.lower(s, [A, B], until="unroll_loops")
            def kernel(A: float32[10], B: float32[10]):
                for io in range(5):
                    B[2 * io] = A[2 * io] * 2.0
                    B[2 * io + 1] = A[2 * io + 1] * 2.0
        """
        self._check_unmarked(LoopKind.UNROLLED, var)
        self._mark("unroll", var, LoopKind.UNROLLED)

    def reverse(self, var: Axis) -> None:
        """Run a loop from its last iteration to its first, as the reader of a reverse scan must.

        ```text
        for i in range(10):   ->   for i in range(10):
            B[i] = A[i] * 2            B[9 - i] = A[9 - i] * 2
        ```

        Args:
            var: The loop.

        Raises:
            ScheduleError: If the loop has another mark, or reduces by a `te.comm_reducer` that is
                not a plain sum, maximum or minimum.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].reverse(B.op.axis[0])
            >>> schedules.lower(s, [A, B])
            def kernel(A: float32[10], B: float32[10]):
                for i in range(10):
                    B[9 - i] = A[9 - i] * 2.0
        """
        self._check_unmarked(LoopKind.REVERSED, var)
        reduction = self._state.formula.reduction
        if var.is_reduction and reduction is not None and not reduction.reducer.plain:
            why = f"the result of '{reduction.reducer.name}' may depend on the order of its terms"
            self._refuse("reverse", var, why)
        self._mark("reverse", var, LoopKind.REVERSED)

    def parallel(self, var: Axis) -> None:
        """Share a loop's iterations among a CPU's threads.

        ```text
        for i in range(10):   ->   for i in parallel(10):
        ```

        Inside another parallel loop, and on a GPU, the loop stays serial.

        Args:
            var: A spatial loop.

        Raises:
            ScheduleError: If the loop has another mark, or is a reduction, on which threads would
                race. `Schedule.rfactor` gives each thread a partial result of its own.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].parallel(B.op.axis[0])
            >>> schedules.lower(s, [A, B])
            def kernel(A: float32[10], B: float32[10]):
                for i in parallel(10):
                    B[i] = A[i] * 2.0
        """
        self._check_unmarked(LoopKind.PARALLEL, var)
        if var.is_reduction:
            name, element = self._state.name, ", ".join(axis.name for axis in self.op.axis)
            raise ScheduleError(
                f"cannot run axis '{var.name}' of '{name}' in parallel: it is a reduction, so "
                f"threads would race on {name}[{element}]. Use s.rfactor({name}, {var.name}) to "
                "give each thread its own partial result."
            )
        self._mark("parallel", var, LoopKind.PARALLEL)

    def bind(self, ivar: Axis, thread_ivar: ThreadAxis) -> None:
        """Run a loop's iterations as a GPU's blocks, threads or virtual threads.

        ```text
        for io in range(2):       ->   for io in blockIdx.x(2):
            for ii in range(5):            for ii in threadIdx.x(5):
        ```

        Threads may share a reduce axis, and then merge their partial results. Virtual threads are
        unrolled, innermost, within each real one. Blocks may share the updates of a scatter, which
        are then atomic. On a CPU the loop stays a loop.

        Args:
            ivar: The loop.
            thread_ivar: An index from `te.thread_axis`.

        Raises:
            ScheduleError: If the loop has another mark, if another loop of the stage has that
                index, or if blocks or virtual threads would share any other reduce axis. At
                lowering, if an attached stage binds blocks, or if the number of threads is not a
                constant.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> block, thread = s[B].split(B.op.axis[0], 5)
            >>> s[B].bind(block, te.thread_axis("blockIdx.x"))
            >>> s[B].bind(thread, te.thread_axis("threadIdx.x"))
            >>> schedules.lower(s, [A, B])
            def kernel(A: float32[10], B: float32[10]):
                with launch('B'):
                    for io in blockIdx.x(2):
                        for ii in threadIdx.x(5):
                            B[5 * io + ii] = A[5 * io + ii] * 2.0
        """
        self._check_loop("bind", ivar)
        if not isinstance(thread_ivar, ThreadAxis):
            self._refuse("bind", ivar, f"{thread_ivar!r} is not from te.thread_axis")
        kind, state = LoopKind(thread_ivar.tag), self._state
        self._check_unmarked(kind, ivar)
        is_atomic = kind in BLOCKS and takes_atomic_updates(state.op)
        if ivar.is_reduction and kind not in THREADS and not is_atomic:
            why = (
                f"it is a reduction, which only the threads of one block can share. Bind it to "
                f"threadIdx, or use s.rfactor({state.name}, {ivar.name}) first"
            )
            self._refuse("bind", ivar, why)
        for other, taken in state.kinds.items():
            if taken is kind and kind is not LoopKind.VIRTUAL and other is not ivar:
                self._refuse("bind", ivar, f"'{other.name}' has {kind.value}. Fuse the two first")
        state.kinds[ivar] = kind
        self._record("bind", ivar, thread_ivar)

    def set_store_predicate(self, predicate: object) -> None:
        """Do nothing, for TVM's sake. One thread stores each element without being told to.

        Args:
            predicate: Ignored.
        """

    def env_threads(self, threads: ThreadAxis | Sequence[ThreadAxis]) -> None:
        """Do nothing, for TVM's sake. Each stage of a scan is launched with the threads it binds.

        Args:
            threads: Ignored.
        """

    def double_buffer(self, stages: int = 2) -> None:
        """In a GPU's shared memory, fill the next iterations' regions while this one's is read.

        ```text
        for k in range(n):   ->   fill S[0] for 0
            fill S for k          for k in range(n):
            read S                    fill S[(k + 1) % 2] for k + 1
                                      read S[k % 2]
        ```

        It has no effect on a CPU, nor if the stage needs what the same iteration computes.

        Args:
            stages: The buffers of the pipeline, of which all but one are being filled. The stages
                at one attach point all get as many as any of them asks for.

        Raises:
            ScheduleError: If the stage cannot move or slides, or if `stages` is not from 2 to 8.

        Examples:
            >>> A, k = te.placeholder((4, 16), name="A"), te.reduce_axis((0, 16), name="k")
            >>> B = te.compute((4,), lambda i: te.sum(A[i, k], axis=k), name="B")
            >>> s = schedules.create_schedule(B)
            >>> S = s.cache_read(A, "shared", [B])
            >>> s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
            >>> s[S].compute_at(s[B], k)
            >>> s[S].double_buffer()
            >>> "A_shared[k % 2," in str(schedules.lower(s, [A, B], until="double_buffer"))
            True
        """
        self._check_movable("double-buffer")
        if self._state.slides:
            self._refuse("double-buffer", None, _ONE_BUFFER)
        if type(stages) is not int or not 2 <= stages <= _MOST_STAGES:
            why = f"stages must be a whole number from 2 to {_MOST_STAGES}, not {stages!r}"
            self._refuse("double-buffer", None, why)
        self._state.pipeline_stages = stages
        self._record("double_buffer", *[stages] * (stages > 2))

    def compute_at(self, parent: Stage, scope: Axis) -> None:
        """Compute, in each iteration of a consumer's loop, just the region that it reads.

        ```text
        for i in range(9):              ->   for io in range(2):
            B[i] = A[i] * 2                      for i in range(5):
        for io in range(2):                          B[i] = A[4 * io + i] * 2
            for ii in range(4):                  for ii in range(4):
                C[..] = B[..] + B[..]                C[..] = B[ii] + B[ii + 1]
        ```

        The buffer shrinks to that region, and so stays in cache. Where the regions of two
        iterations overlap, elements are computed twice, unless the stage is to `slide`. At or
        inside a vectorized loop, the region is what all of that loop's lanes read.

        A scan is computed for the channels that are read, and as far as the last row that is. At a
        loop over time, each iteration goes on from the one before. Only the rows that are still
        needed are kept.

        Args:
            parent: A stage that reads this one, directly or through others.
            scope: One of its loops: the attach point.

        Raises:
            ScheduleError: If the stage cannot move, or `parent` does not read it. At lowering, if
                it is also read outside that loop, or after the reduction that the loop belongs to;
                or if a scan's rows are not read in its own order, along this one serial loop.

        Examples:
            >>> A = te.placeholder((9,), name="A")
            >>> B = te.compute((9,), lambda i: A[i] * 2, name="B")
            >>> C = te.compute((8,), lambda i: B[i] + B[i + 1], name="C")
            >>> s = schedules.create_schedule(C)
            >>> outer, inner = s[C].split(C.op.axis[0], 4)
            >>> s[B].compute_at(s[C], outer)
            >>> schedules.lower(s, [A, C])
            def kernel(A: float32[9], C: float32[8]):
                for io in range(2):
                    B = global_buffer(float32[5])
                    for i in range(5):
                        B[i] = A[4 * io + i] * 2.0
                    for ii in range(4):
                        C[4 * io + ii] = B[ii] + B[ii + 1]
        """
        if not isinstance(self.op, ScanOp) or self._state.stored_for is not self.op:
            self._check_movable("attach")
        self._check_not_output("attach")
        if not isinstance(parent, Stage) or parent._graph is not self._graph:
            self._refuse("attach", None, f"{parent!r} is not a stage of this schedule; pass s[T]")
        parent._check_loop(f"compute '{self._state.name}' at", scope)
        consumer = parent._state
        if not self._graph.feeds(self._state, consumer):
            why = f"'{consumer.name}' does not read it. Attach it to a consumer"
            self._refuse("attach", None, why)
        self._place(Attachment(consumer, scope))
        self._record("compute_at", consumer, AxisRef.of(consumer, scope))

    def slide(self) -> None:
        """In each iteration of the attach point, compute only what the one before has not.

        ```text
        for y in range(8):             ->   for y in range(8):
            for i in range(3):                  for i in range(2 if y else 0, 3):
                B[i] = f(y + i)                     B[(y + i) % 3] = f(y + i)
            C[y] = B[0] + B[2]                  C[y] = B[y % 3] + B[(y + 2) % 3]
        ```

        The buffer outlives the iteration, and stays the size of one region: new rows take the
        places of old ones. This is Halide's `store_at` the loop around the attach point. To use
        threads, split the rows into strips, run those in parallel, and slide within each.

        Attaching the stage again, inlining it or moving it to the root undoes this. An attached
        scan goes on from the iteration before by itself, so there this has no effect.

        Raises:
            ScheduleError: If the stage is not attached, or is double-buffered. At lowering, if the
                attach point is parallel or bound, or if the region moves along it in more than one
                dimension, or to and fro.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> C = te.compute((8,), lambda y: B[y] + B[y + 2], name="C")
            >>> s = schedules.create_schedule(C)
            >>> s[B].compute_at(s[C], C.op.axis[0])
            >>> s[B].slide()
            >>> schedules.lower(s, [A, C])
            def kernel(A: float32[10], C: float32[8]):
                B = global_buffer(float32[3])
                for y in range(8):
                    for i in range(2 * min(y, 1), 3):
                        B[(y + i) % 3] = A[y + i] * 2.0
                    C[y] = B[y % 3] + B[(y + 2) % 3]
        """
        if not self._state.attachment:
            self._refuse("slide", None, "it is not attached to a loop. Call compute_at first")
        if self._state.pipeline_stages > 1:
            self._refuse("slide", None, _ONE_BUFFER)
        self._state.slides = True
        self._record("slide")

    def compute_inline(self) -> None:
        """Store nothing: put the stage's formula in place of each read.

        ```text
        for i in range(9):           ->   for i in range(8):
            B[i] = A[i] * 2                   C[i] = A[i] * 2 + A[i + 1] * 2
        for i in range(8):
            C[i] = B[i] + B[i + 1]
        ```

        Raises:
            ScheduleError: If the stage cannot move, is a reduction, or has stages attached to it.

        Examples:
            >>> A = te.placeholder((9,), name="A")
            >>> B = te.compute((9,), lambda i: A[i] * 2, name="B")
            >>> C = te.compute((8,), lambda i: B[i] + B[i + 1], name="C")
            >>> s = schedules.create_schedule(C)
            >>> s[B].compute_inline()
            >>> schedules.lower(s, [A, C])
            def kernel(A: float32[9], C: float32[8]):
                for i in range(8):
                    C[i] = A[i] * 2.0 + A[i + 1] * 2.0
        """
        self._check_movable("inline")
        if self._state.formula.reduction is not None:
            why = "it is a reduction. Use compute_at to keep it in its reader"
            self._refuse("inline", None, why)
        if self._state.attached:
            why = f"'{self._state.attached[0].name}' is computed inside it. Move that first"
            self._refuse("inline", None, why)
        self._place(None, inlined=True)
        self._record("compute_inline")

    def compute_root(self) -> None:
        """Compute the whole tensor before its consumers, as is the default.

        It undoes `compute_at` or `compute_inline`.

        ```text
        for i in range(8):                   ->   for i in range(9):
            C[i] = A[i] * 2 + A[i + 1] * 2            B[i] = A[i] * 2
                                                  for i in range(8):
                                                      C[i] = B[i] + B[i + 1]
        ```

        Examples:
            >>> A = te.placeholder((9,), name="A")
            >>> B = te.compute((9,), lambda i: A[i] * 2, name="B")
            >>> C = te.compute((8,), lambda i: B[i] + B[i + 1], name="C")
            >>> s = schedules.create_schedule(C)
            >>> s[B].compute_inline()
            >>> s[B].compute_root()
            >>> "B = global_buffer(float32[9])" in str(schedules.lower(s, [A, C]))
            True
        """
        self._place(None)
        self._record("compute_root")

    def set_scope(self, scope: str) -> None:
        """Say which of a GPU's memories holds the tensor, if it is attached. A CPU has only one.

        ```text
        B = global_buffer(float32[2])   ->   B = local_buffer(float32[2])
        ```

        Args:
            scope: `"shared"` by a block, `"local"` to a thread, or `"global"`. An attached
                `"global"` stage is shared if threads divide its elements, and is otherwise local.
                A `"local"` one that they divide stays in their registers, unless some read the
                elements of others.

        Raises:
            ScheduleError: If the scope is unknown, or the stage cannot move. At lowering for a GPU,
                if a shared stage would need what each thread has of a local one.

        Examples:
            >>> A = te.placeholder((9,), name="A")
            >>> B = te.compute((9,), lambda i: A[i] * 2, name="B")
            >>> C = te.compute((8,), lambda i: B[i] + B[i + 1], name="C")
            >>> s = schedules.create_schedule(C)
            >>> s[B].compute_at(s[C], C.op.axis[0])
            >>> s[B].set_scope("local")
            >>> "B = local_buffer(float32[2])" in str(schedules.lower(s, [A, C]))
            True
        """
        self._check_movable("set the scope of")
        self._state.scope = checked_scope(scope)
        self._record("set_scope", scope)

    def transform_layout(self, mapping_function: Callable[..., Any] | str) -> tuple[Axis, ...]:
        """Store the tensor in another order, which its loops then follow.

        ```text
        for i in range(6):       ->   for jo in range(2):
            for j in range(8):            for i in range(6):
                B[i, j] = ...                 for ji in range(4):
                                                  B[jo, i, ji] = ...
        ```

        Formulas keep their logical indices. Places that no element maps to are padding, and are
        written as zeros. An argument must then be passed in the new layout; a constant is repacked
        once, at build. A second call maps the result of the first.

        Args:
            mapping_function: A function from indices to stored indices, which may use `+`, `-`, and
                `*`, `//` and `%` by positive sizes. Or both ends by name, as in `"NCHW->NCHW8c"`.
                Or a format of a channel-first tensor, such as `"HWC8"`.

        Returns:
            The stored axes.

        Raises:
            ScheduleError: If the map cannot be inverted, if the stage's spatial loops are scheduled
                already, or if it is a direct input or result of a scan or an extern.

        Examples:
            >>> B = te.compute((6, 8), lambda i, j: i + j, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].transform_layout(lambda i, j: [j // 4, i, j % 4])
            (jo, i, ji)
        """
        state, action = self._state, "change the layout of"
        self._check_not_pinned(action)
        loops = {axis for axis in state.loops if not state.use_of(axis)}
        if state.alignments or (state.loops and not loops.issuperset(state.stored_axes)):
            self._refuse(action, None, "its loops are scheduled already. Change the layout first")
        axes = state.stored_axes or axes_of(state.outputs[0])
        try:
            if isinstance(mapping_function, str):
                layout = Layout.named(axes, mapping_function, state.layout)
            else:
                layout = Layout.of(axes, _apply(mapping_function, axes), state.layout)
        except ScheduleError as error:
            self._refuse(action, None, str(error).removesuffix("."))
        state.lay_out(layout)
        is_named = isinstance(mapping_function, str)
        given = mapping_function if is_named else IndexMap(axes, layout.mapping)
        self._record("transform_layout", given, results=layout.stored_axes)
        return layout.stored_axes

    def storage_align(self, axis: Axis, factor: int, offset: int, swizzle: bool = False) -> None:
        """Pad the storage so that the stride of `axis`, modulo `factor`, is `offset`.

        ```text
        B[i, j] is at 32 * i + j   ->   B[i, j] is at 33 * i + j
        ```

        The elements of a column then fall in different banks of a GPU's shared memory, or in
        different sets of a CPU's cache. A swizzle gets the same banks with no padding: each row is
        rotated by `offset` more than the one before, within every `factor` of its elements.

        ```text
        B[i, j] is at 32 * i + j   ->   B[i, j] is at 32 * i + (j + i) % 32
        ```

        Args:
            axis: One of the stored dimensions.
            factor: The modulus.
            offset: The remainder.
            swizzle: Whether to rotate the rows in place of padding them. Rows of a symbolic length
                stay as they are.

        Raises:
            ScheduleError: If the stage cannot move, or `axis` is not one of its stored dimensions;
                for a swizzle, the last but one.

        Examples:
            >>> B = te.compute((32, 32), lambda i, j: i + j, name="B")
            >>> C = te.compute((32, 32), lambda i, j: B[j, i], name="C")
            >>> s = schedules.create_schedule(C)
            >>> s[B].storage_align(B.op.axis[0], 32, 1)
            >>> "strides=[33, 1]" in str(schedules.lower(s, [C]))
            True
        """
        self._check_movable("align")
        if not any(axis is stored for stored in self._state.stored_axes):
            why = f"it is not one of its dimensions, {self._state.stored_axes}"
            self._refuse("align", axis, why)
        factor = self._count("align", axis, "factor", factor)
        offset = self._count("align", axis, "offset", offset, least=0)
        if type(swizzle) is not bool:
            self._refuse("align", axis, f"swizzle must be True or False, not {swizzle!r}")
        if swizzle and axis not in Axes(self._state.stored_axes[-2:-1]):
            self._refuse("align", axis, "a swizzle rotates rows, so it takes the last axis but one")
        self._state.alignments[axis] = Alignment(factor, offset, swizzle)
        keywords: dict[str, Any] = {"swizzle": True} if swizzle else {}
        self._record("storage_align", axis, factor, offset, **keywords)

    def prefetch(self, tensor: Tensor, var: Axis, offset: int) -> None:
        """In each iteration of a loop, ask the cache for what a later iteration will use.

        ```text
        for i in range(4):        ->   for i in range(4):
            for k in range(16):            prefetch(A[i + 1, 0])
                B[i] += A[i, k]            for k in range(16):
                                               B[i] += A[i, k]
        ```

        There is one prefetch for each cache line. Reads at indices from data are left out. It has
        no effect on a GPU, or at a vectorized loop.

        Args:
            tensor: One that the stage reads, or the stage's own.
            var: The loop.
            offset: How many iterations to look ahead.

        Raises:
            ScheduleError: If the stage does not use the tensor. At lowering, if the tensor is
                inlined or attached.

        Examples:
            >>> A, k = te.placeholder((4, 16), name="A"), te.reduce_axis((0, 16), name="k")
            >>> B = te.compute((4,), lambda i: te.sum(A[i, k], axis=k), name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].prefetch(A, B.op.axis[0], 1)
            >>> "prefetch(A[" in str(schedules.lower(s, [A, B]))
            True
        """
        self._check_loop("prefetch at", var)
        offset = self._count("prefetch at", var, "offset", offset, least=0)
        source = self._graph.find(tensor.op) if isinstance(tensor, Tensor) else None
        if source is None or not (source is self._state or self._graph.feeds(source, self._state)):
            self._refuse("prefetch at", var, f"it does not read {tensor!r}")
        tensor = source.outputs[tensor.value_index]
        self._state.prefetches.append(PrefetchRequest(tensor, var, offset))
        self._record("prefetch", tensor, var, offset)

    def tensorize(self, var: Axis, tensor_intrin: TensorIntrin) -> None:
        """Replace a loop, and those inside it, with a call of an intrinsic.

        ```text
        for io in range(2):             ->   for io in range(2):
            for ii in range(8):                  dot_int16(&U[0], &V[8 * io, 0], &D[8 * io])
                for k in range(2):
                    D[..] += U[k] * V[.., k]
        ```

        The loops must have the pattern's extents and compute its formula, over tiles whose last
        dimension is contiguous. Tiles that an edge cuts short keep their loops.

        Args:
            var: The outermost loop to replace.
            tensor_intrin: The pattern and its code, from `te.decl_tensor_intrin`.

        Raises:
            ScheduleError: If one of the loops is marked, or the stage has a vectorized loop. At
                lowering, since inlining and layouts can change the formula, if the loops do not
                match.

        Examples:
            >>> def dots(rows):
            ...     U, V = te.placeholder((2,), "int16"), te.placeholder((rows, 2), "int16")
            ...     k = te.reduce_axis((0, 2))
            ...     term = lambda i: U[k].astype("int32") * V[i, k]
            ...     return [U, V, te.compute((rows,), lambda i: te.sum(term(i), axis=k))]
            >>> *_, D = args = dots(16)
            >>> s = schedules.create_schedule(D)
            >>> _, row = s[D].split(D.op.axis[0], 8)
            >>> s[D].tensorize(row, te.decl_tensor_intrin(dots(8)[2], name="dot_int16"))
            >>> "dot_int16(" in str(schedules.lower(s, args))
            True
        """
        self._check_loop("tensorize", var)
        state = self._state
        if not isinstance(tensor_intrin, TensorIntrin):
            self._refuse("tensorize", var, f"{tensor_intrin!r} is not from te.decl_tensor_intrin")
        if LoopKind.VECTORIZED in state.kinds.values():
            why = "the stage has a vectorized loop, which must be innermost too"
            self._refuse("tensorize", var, why)
        for loop in state.loops[self._position(var) :]:
            self._check_untouched("tensorize", loop)
        if (state.formula.reduction is None) != (tensor_intrin.op.reduction is None):
            self._refuse("tensorize", var, "only one of the stage and the pattern is a reduction")
        state.intrinsic = var, tensor_intrin
        self._record("tensorize", var, tensor_intrin)

    def pragma(self, var: Axis, pragma_type: str, pragma_value: int | None = None) -> None:
        """Put one of TVM's pragmas on a loop.

        `"auto_unroll_max_step"` unrolls the loops at and inside `var`, from the innermost out,
        while they come to at most `pragma_value` statements. With 16:

        ```text
        for i in range(6):       ->   for i in range(6):
            for j in range(8):            for j in unrolled(8):
        ```

        `"unroll"` and `"vectorize"` are those primitives. `"unroll_explicit"` and TVM's three
        `"parallel_"` pragmas are accepted and do nothing.

        Args:
            var: The loop.
            pragma_type: The pragma's name.
            pragma_value: The number of statements, for `"auto_unroll_max_step"`.

        Raises:
            ScheduleError: If the pragma is unknown, or lacks the number that it needs.

        Examples:
            >>> B = te.compute((6, 8), lambda i, j: i + j, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].pragma(B.op.axis[0], "auto_unroll_max_step", 16)
            >>> "for j in unrolled(8)" in str(schedules.lower(s, [B]))
            True
        """
        self._check_loop("put a pragma on", var)
        if pragma_type not in _PRAGMAS:
            why = f"{pragma_type!r} is unknown; the pragmas are {', '.join(_PRAGMAS)}"
            self._refuse("put a pragma on", var, why)
        if pragma_type in ("unroll", "vectorize"):
            getattr(self, pragma_type)(var)
        elif pragma_type == "auto_unroll_max_step":
            steps = self._count("put a pragma on", var, pragma_type, pragma_value, least=0)
            self._state.unroll_limits[var] = steps
            self._record("pragma", var, pragma_type, steps)

    def _record(
        self, primitive: str, *arguments: Any, results: Sequence[Axis] = (), **keywords: Any
    ) -> None:
        state = self._state
        refs = [AxisRef.of(state, x) if isinstance(x, Axis) else x for x in arguments]
        self._steps.append(Step(primitive, state, refs, keywords, results))

    def _new_axis(self, name: str, extent: Index, is_reduction: bool) -> Axis:
        self._state.axes.append(Axis(name, ZERO, extent, is_reduction=is_reduction))
        return self._state.axes[-1]

    def _position(self, axis: Axis) -> int:
        return position_of(axis, self._state.loops)

    def _mark(self, primitive: str, axis: Axis, kind: LoopKind) -> None:
        self._state.kinds[axis] = kind
        self._record(primitive, axis)

    def _place(self, attachment: Attachment | None, inlined: bool = False) -> None:
        state = self._state
        if state.attachment:
            state.attachment.stage.attached.remove(state)
        state.attachment, state.inlined, state.slides = attachment, inlined, False
        if attachment:
            attachment.stage.attached.append(state)

    def _refuse(self, action: str, axis: object, why: str) -> NoReturn:
        subject = "" if axis is None else f"axis '{axis}' of "
        raise ScheduleError(f"cannot {action} {subject}'{self._state.name}': {why}.")

    def _count(self, action: str, axis: Axis, role: str, value: Any, least: int = 1) -> int:
        value = value.value if isinstance(value, Const) else value
        if isinstance(value, Expr) or not hasattr(value, "__index__") or not least <= value < 2**31:
            why = f"{role} must be a whole number from {least} to 2**31 - 1, not {value!r}"
            self._refuse(action, axis, why)
        return operator.index(value)

    def _check_has_loops(self, action: str) -> None:
        if not isinstance(self.op, ComputeOp):
            why = "it has no formula, and so no loops. Use s.cache_read for a copy"
            self._refuse(action, None, why)
        if self._state.inlined:
            self._refuse(action, None, "it is inlined, so it has no loops. Call compute_root first")

    def _check_movable(self, action: str) -> None:
        if not isinstance(self.op, ComputeOp | ScanOp):
            self._refuse(action, None, "it has no formula. Use s.cache_read for a copy that has")
        self._check_not_pinned(action)
        self._check_not_output(action)

    def _check_not_output(self, action: str) -> None:
        if self._state.is_output:
            why = "it is an output. Use s.cache_write for a copy that can move"
            self._refuse(action, None, why)

    def _check_not_pinned(self, action: str) -> None:
        if user := self._state.stored_for:
            how = format_of(self._state.layout_of(self._state.outputs[0]))
            how = "row-major" if how == LINEAR else f"in format {how}"
            why = f"'{user.name}' needs it whole and {how}. Add a stage that copies it"
            self._refuse(action, None, why)

    def _check_loop(self, action: str, axis: Axis) -> None:
        self._check_has_loops(f"{action} a loop of")
        if not isinstance(axis, Axis) or axis not in set(self._state.loops):
            once = isinstance(axis, Axis) and axis in set(self._state.axes)
            fate = "was replaced by an earlier step" if once else "is not one of its axes"
            self._refuse(action, axis, f"it {fate}; its loops are {self._state.loops}")
        if axis in self._state.tensorized_loops:
            self._refuse(action, axis, "it is tensorized, so it is no longer a loop")

    def _check_untouched(self, action: str, axis: Axis, attached_can_move: bool = False) -> None:
        self._check_loop(action, axis)
        if use := self._state.use_of(axis, attached_can_move):
            self._refuse(action, axis, f"{use}. Do the {action} first")

    def _check_unmarked(self, kind: LoopKind, axis: Axis) -> None:
        verb = _VERBS.get(kind, "bind")
        self._check_loop(verb, axis)
        if self._state.kinds.get(axis, kind) is not kind:
            why = f"it is already {self._state.kinds[axis].in_words}. Split it to do both"
            self._refuse(verb, axis, why)


def checked_scope(scope: str) -> str:
    if scope not in SCOPES:
        raise ScheduleError(f"unknown scope {scope!r}; the scopes are {', '.join(SCOPES)}")
    return scope


def _apply(mapping: Callable[..., Any], axes: Sequence[Axis]) -> list[Expr]:
    try:
        inspect.signature(mapping).bind(*axes)
    except TypeError:
        raise ScheduleError(f"the mapping must be a function of {len(axes)} indices") from None
    result = mapping(*axes)
    return [as_expr(x) for x in (result if isinstance(result, list | tuple) else [result])]
