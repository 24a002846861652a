"""A schedule: every stage's choices, and the steps that led to them."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from schedules import dataflow, narrow, online, prefixes, trace, words
from schedules.errors import MAX_OPERATIONS, ScheduleError
from schedules.stage import Axes, Stage, checked_scope
from schedules.state import Graph, StageState
from schedules.trace import AxisRef, Step
from te.lang.expr import Axis, Call, nodes
from te.lang.printer import Names
from te.lang.tensor import ComputeOp, ConstantOp, Operation, PlaceholderOp, Tensor

Source = Tensor | Operation

# All that a trace may call. Every public method of a stage is a primitive.
_SCHEDULE_PRIMITIVES = {
    *("cache_read", "cache_write", "cache_unpacked", "rfactor", "factor_scan"),
    *("merge_online", "pack_terms", "unroll_reduction"),
}
_STAGE_PRIMITIVES = {name for name, x in vars(Stage).items() if callable(x) and name[0] != "_"}


class Schedule:
    """How to compute some tensors. Make one with `create_schedule`.

    `s[T]` is the `Stage` of a tensor or operation, whose primitives arrange its loops. The
    schedule's own primitives add stages. Every call is recorded, so a schedule prints as the Python
    that rebuilds it, and can be stored as JSON.

    Examples:
        >>> A = te.placeholder((10,), name="A")
        >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
        >>> s = schedules.create_schedule(B)
        >>> s[B].parallel(B.op.axis[0])
        >>> targets.build(s, [A, B])(np.arange(10, dtype="float32"))[:3].tolist()
        [0.0, 2.0, 4.0]
    """

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self._graph = Graph(outputs)
        self._steps: list[Step] = []
        self._stages: dict[StageState, Stage] = {}

    def __getitem__(self, key: Source) -> Stage:
        """The stage of a tensor or operation.

        Raises:
            ScheduleError: If it is not part of this schedule.
        """
        state = self._find(key)
        return self._stages.setdefault(state, Stage(state, self._graph, self._steps))

    @property
    def stages(self) -> list[Stage]:
        """The declared stages, producers first, and then those that primitives added."""
        return [self[state.op] for state in self._graph.stages]

    @property
    def tensors(self) -> list[Tensor]:
        """The first tensor of each of `stages`."""
        return [state.outputs[0] for state in self._graph.stages]

    @property
    def outputs(self) -> list[Operation]:
        """The operations that it was created for."""
        return [state.outputs[0].op for state in self._graph.outputs]

    def normalize(self) -> Schedule:
        """Do nothing, for TVM's sake, which needs the call before it infers bounds.

        Returns:
            This schedule.
        """
        return self

    def cache_read(
        self,
        tensor: Tensor,
        scope: str,
        readers: Source | Sequence[Source],
        reads: Sequence[int] | None = None,
        axes: Sequence[Sequence[Axis]] | None = None,
    ) -> Tensor:
        """Make some stages read a copy of a tensor, which can be attached and laid out at will.

        ```text
        for i in range(10):   ->   for i in range(10):
            B[i] = A[i] * 2            A_local[i] = A[i]
                                   for i in range(10):
                                       B[i] = A_local[i] * 2
        ```

        With `Stage.compute_at` and `Stage.transform_layout`, this is how an operand is packed on a
        CPU, or staged in shared memory on a GPU.

        Args:
            tensor: The tensor to copy.
            scope: The memory of the copy, as for `Stage.set_scope`.
            readers: The tensors or operations that are to read the copy. One that reads the tensor
                only through inlined stages takes their formulas into its own.
            reads: Which of one reader's reads are to use the copy, if not all. Its distinct reads,
                of any tensor, are numbered from 0 as they are written: in `A[i, k] * A[j, k]`,
                `[1]` is `A[j, k]`. A read inside an index comes before the one that it indexes.
            axes: In place of `reads`: for each dimension of the copy, the axes of one reader that
                it counts through. The copy then has an element for each of their values, from the
                read that needs most of them, and no other. For `X[i + r, c]`, `[[i], [r, c]]` gives
                the matrix that makes a convolution a product.

        Returns:
            The copy.

        Raises:
            ScheduleError: If there are no readers, if one does not read the tensor, if
                `reads` or `axes` do not pick reads of the tensor in one reader, if a read by `axes`
                has to be checked, or if the scope is unknown.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> copy = s.cache_read(A, "local", [B])
            >>> [tensor.name for tensor in s[B].op.input_tensors]
            ['A.local']
        """
        tensor = self._find(tensor).outputs[getattr(tensor, "value_index", 0)]
        states = list(dict.fromkeys(map(self._find, _listed(readers))))
        if not states:
            raise ScheduleError(f"cannot cache '{tensor.name}': no readers were given.")
        arguments: list[Any] = [tensor, checked_scope(scope), [x.outputs[0] for x in states]]
        if axes is None:
            cache = dataflow.cache_read(self._graph, tensor, scope, states, reads)
            arguments += [] if reads is None else [[*reads]]
        elif reads is not None or len(states) > 1:
            raise ScheduleError(
                f"cannot cache '{tensor.name}' by axes: give one reader, and no reads=."
            )
        else:
            cache = dataflow.cache_by_axes(self._graph, tensor, scope, states[0], axes)
            arguments += [None, [[AxisRef.of(states[0], x) for x in group] for group in axes]]
        self._record("cache_read", arguments, cache)
        return cache.outputs[0]

    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        """Compute a tensor into a new one, and leave its own stage only the copy back.

        ```text
        for i in range(4):        ->   for i in range(4):
            for k in range(16):            for k in range(16):
                B[i] += A[i, k]                B_local[i] += A[i, k]
                                       for i in range(4):
                                           B[i] = B_local[i]
        ```

        The stage keeps its spatial axes; its reduce axes move to the new tensor. That can be
        attached, where an output cannot. Small tiles of partial results are kept in registers
        without this.

        Of a scan, the new tensor is the scan, and its own stage gets loops that copy the result.
        Attached to those, the scan runs in their tiles and on their threads.

        Args:
            tensor: A tensor, or the tensors of one stage.
            scope: The memory of the new tensor, as for `Stage.set_scope`.

        Returns:
            The new tensor, or a tuple of them if the stage has several outputs.

        Raises:
            ScheduleError: If the stage has no formula or is tensorized, if its reduction loops are
                scheduled already, if a scan's results differ in shape, or if the scope is unknown.

        Examples:
            >>> A, k = te.placeholder((4, 16), name="A"), te.reduce_axis((0, 16), name="k")
            >>> B = te.compute((4,), lambda i: te.sum(A[i, k], axis=k), name="B")
            >>> s = schedules.create_schedule(B)
            >>> local = s.cache_write(B, "local")
            >>> s[local].leaf_iter_vars, s[B].leaf_iter_vars
            ((i, k), (i,))
        """
        states = set(map(self._find, _listed(tensor)))
        if len(states) != 1:
            raise ScheduleError("cache_write takes the tensors of exactly one stage.")
        [state] = states
        cache = dataflow.cache_write(self._graph, state, checked_scope(scope))
        return self._record("cache_write", [state.outputs[0], scope], cache)

    def rfactor(self, tensor: Tensor, axis: Axis, factor_axis: int = 0, pad: bool = False) -> Any:
        """Turn a reduction loop into a dimension of a new tensor of partial results.

        ```text
        for ko in range(4):               ->   for ki in range(4):
            for ki in range(4):                    for ko in range(4):
                B[i] += A[i, 4 * ko + ki]              B_rf[ki, i] += A[i, 4 * ko + ki]
                                               for ki in range(4):
                                                   B[i] += B_rf[ki, i]
        ```

        In the new stage the loop is spatial, so it can run in parallel or as the lanes of a vector.
        The primitive is from Suriana, Adams and Kamil, "Parallel Associative Reductions in Halide"
        (CGO 2017).

        Args:
            tensor: The result of a reduction.
            axis: One of its stage's reduction loops.
            factor_axis: Where the new dimension goes. A negative place counts from the end.
            pad: Whether a sum of products of two reads, whose split does not divide, reads copies
                of them that are padded with zeros. Its terms then need no condition.

        Returns:
            The partial results, or a tuple of them if the reduction has several.

        Raises:
            ScheduleError: If `axis` is not a reduction loop, if any of those is marked or has a
                stage attached, or if the stage is tensorized.

        Examples:
            >>> A, k = te.placeholder((4, 16), name="A"), te.reduce_axis((0, 16), name="k")
            >>> B = te.compute((4,), lambda i: te.sum(A[i, k], axis=k), name="B")
            >>> s = schedules.create_schedule(B)
            >>> ko, ki = s[B].split(k, 2)
            >>> s.rfactor(B, ki).shape
            (2, 4)
        """
        state = self._find(tensor)
        arguments = [state.outputs[0], AxisRef.of(state, axis), factor_axis]
        partial = dataflow.rfactor(self._graph, state, axis, factor_axis, bool(pad))
        return self._record("rfactor", arguments + [True] * bool(pad), partial)

    def factor_scan(self, tensor: Tensor, length: int) -> Tensor:
        """Take a running total in blocks, so that only the blocks' totals are scanned.

        ```text
        S[t] = S[t - 1] + X[t - 1]   ->   T[b] = sum(X[4 * b + k], axis=k)
                                          C[b] = C[b - 1] + T[b - 1]
                                          S[t] = C[t // 4] + the first t % 4 terms of its block
        ```

        The tensor's stage then has loops, and any of its rows can be computed by itself. A sum of
        floats is added in another order, as by `rfactor`.

        Args:
            tensor: The result of a scan from one row, whose step is the sum, the maximum or the
                minimum of the row before and of a term that does not depend on it.
            length: The steps in a block, from 2 to 64.

        Returns:
            The scan of the totals, which can be factored in turn.

        Raises:
            ScheduleError: If it is no such scan, if it adds 16-bit floats, or if it is scheduled.

        Examples:
            >>> Y = te.ops.cumsum(te.placeholder((100,), name="X"))
            >>> s = schedules.create_schedule(Y)
            >>> s.factor_scan(Y.op.input_tensors[0], 8).shape
            (13,)
        """
        state = self._find(tensor)
        carries = prefixes.factor_scan(self._graph, state, length)
        result: Tensor = self._record("factor_scan", [state.outputs[0], length], carries)
        return result

    def merge_online(
        self, tensor: Tensor, block: int, weights: str | None = None
    ) -> tuple[Tensor, ...]:
        """Take a maximum, and the sums of `exp(x - maximum)` that follow it, in one pass of blocks.

        ```text
        M = max(X[k])                 ->   for ko in range(blocks):
        L = sum(exp(X[k] - M))                 M_rf = max(X[k] in the block)
        Y = log(L) + M                         L_rf = sum(exp(X[k] - M_rf) in the block)
                                               l = l * exp(m - m') + L_rf * exp(M_rf - m')
                                               m = m', which is max(m, M_rf)
                                           Y = log(l) + m
        ```

        The stage's one reduce axis is then the loop over the blocks. With the new stages and `X`
        attached to it, a row of `X` is never stored. That makes attention FlashAttention.

        Each sum's terms are that power, times or divided by anything else, under any masks. Blocks
        that a mask on indices leaves empty are skipped. The stages between the maximum and `tensor`
        are no longer computed, unless others read them.

        Args:
            tensor: A result of such sums. The maximum is the last one that it depends on.
            block: How many terms a block has. It need not divide their number.
            weights: A dtype, to make each sum a plain product of matrices, which tests no mask that
                only makes powers 0. With `"float16"` or `"bfloat16"`, a sum whose other factor has
                that dtype takes its powers in it too, as tensor cores need: in up to three pieces
                along one more reduce axis, so that they lose no precision that the formula keeps.
                An infinite factor may then give NaN. The formula's own roundings of powers and
                weights to 16 bits, which are otherwise refused, give way to this dtype.

        Returns:
            The partial results of a block: its maximum, its powers, and then each of its sums,
            after its 16-bit weights if it has any.

        Raises:
            ScheduleError: If the formulas are not of this form, if `weights` does not suit them,
                or if their reductions are scheduled already. The message says which stage stands
                in the way.

        Examples:
            >>> X, k = te.placeholder((4, 1000), name="X"), te.reduce_axis((0, 1000), name="k")
            >>> M = te.compute((4,), lambda i: te.max(X[i, k], axis=k), name="M")
            >>> L = te.compute((4,), lambda i: te.sum(te.exp(X[i, k] - M[i]), axis=k), name="L")
            >>> Y = te.compute((4,), lambda i: te.log(L[i]) + M[i], name="Y")
            >>> s = schedules.create_schedule(Y)
            >>> partials = s.merge_online(Y, 256)
            >>> [(x.name, x.shape) for x in partials]
            [('M.rf', (4, 4)), ('powers.rf', (4, 4, 256)), ('L.rf', (4, 4))]
            >>> for x in partials:
            ...     s[x].compute_at(s[Y], s[Y].op.reduce_axis[0])
        """
        state = self._find(tensor)
        if type(block) is not int or not 1 <= block < 2**31:
            raise ScheduleError(
                f"cannot merge '{state.name}' online: block must be a whole number from 1 to "
                f"2**31 - 1, not {block!r}."
            )
        stages = online.merge_online(self._graph, state, block, weights)
        partials, given = tuple(x.outputs[0] for x in stages), [] if weights is None else [weights]
        self._steps.append(
            Step("merge_online", None, [state.outputs[0], block, *given], {}, partials)
        )
        return partials

    def pack_terms(
        self, tensor: Tensor, axis: Axis, fields: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        """Take a sum of products of narrow numbers a 32-bit word at a time.

        ```text
        for k in range(64):               ->   for k in range(16):
            C[i, j] += A[i, k] * B[k, j]           A_words[i, k] = word(A[i, 4 * k], ...)
                                                   B_words[k, j] = word(B[4 * k, j], ...)
                                               for k in range(16):
                                                   C[i, j] += dot(A_words[i, k], B_words[k, j])
        ```

        On a CPU that has the instruction, a vector of `dot` is that instruction. The words are
        ordinary tensors, and the sum an ordinary sum, to tile, pack and vectorize like any other.

        Integers stay exact. Where a factor does not fit its fields, a zero point or a sign is taken
        out of it, and made up for after the sum. The last word is padded with zeros.

        Args:
            tensor: The result of the sum.
            axis: The reduce axis whose neighbouring terms share a word.
            fields: What the words of the first factor hold, and those of the second. `"uint8"` and
                `"int8"` pair in any way, and `"uint7"` with `"int8"`. `"int16"`, `"bfloat16"` and
                `"float32"` each pair with themselves. Whole numbers may be `"float32"` if their sum
                is never rounded.

        Returns:
            The words of each factor.

        Raises:
            ScheduleError: If the formula is not such a sum, if a factor cannot be shown to fit its
                fields, or if the reduction is scheduled already. The message says which.

        Examples:
            >>> A, B = te.placeholder((8, 64), "uint8", "A"), te.placeholder((64, 16), "int8", "B")
            >>> k = te.reduce_axis((0, 64), name="k")
            >>> def product(i, j):
            ...     return te.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), axis=k)
            >>> C = te.compute((8, 16), product, name="C")
            >>> s = schedules.create_schedule(C)
            >>> [(x.name, x.shape) for x in s.pack_terms(C, k, ["uint8", "int8"])]
            [('A.words', (8, 16)), ('B.words', (16, 16))]
        """
        state = self._find(tensor)
        reference = AxisRef.of(state, axis)
        first, second = words.pack_terms(self._graph, state, axis, fields)
        arguments = [state.outputs[0], reference, list(fields)]
        self._steps.append(Step("pack_terms", None, arguments, {}, (first, second)))
        return first, second

    def unroll_reduction(self, tensor: Tensor) -> None:
        """Write a short reduction out term by term, so that its stage can be inlined.

        ```text
        for k in range(3):       ->   B[i] = A[i, 0] + A[i, 1] + A[i, 2]
            B[i] += A[i, k]
        ```

        Args:
            tensor: The result of a reduction of at most 64 terms.

        Raises:
            ScheduleError: If it has no such reduction, or if that is scheduled already.

        Examples:
            >>> A, k = te.placeholder((4, 3), name="A"), te.reduce_axis((0, 3), name="k")
            >>> B = te.compute((4,), lambda i: te.sum(A[i, k], axis=k), name="B")
            >>> s = schedules.create_schedule(B)
            >>> s.unroll_reduction(B)
            >>> s[B].leaf_iter_vars
            (i,)
        """
        state = self._find(tensor)
        dataflow.unroll_reduction(self._graph, state)
        self._steps.append(Step("unroll_reduction", None, [state.outputs[0]], {}, ()))

    def cache_unpacked(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Give the unpacking of narrow weights a stage that runs at each call, not at build.

        ```text
        at build:                      ->   at build:
            D[j, k] = W[j, k] * S[j]            D_part0[k, j] = W[j, k];  D_part1[j] = S[j]
        Y[j] = sum(X[k] * D[j, k])          D_unpacked[k, j] = D_part0[k, j] * D_part1[j]
                                            Y[j] = sum(X[k] * D_unpacked[k, j])
        ```

        Each constant float in the terms is cut where the fewest bits cross, through all the
        unscheduled stages that it reads. The parts below the cut can be laid out at will. Those
        with at most 16 values are packed into words of uint32, along a reduce axis. Inline the
        stage that unpacks them to do so in registers, or attach it to fill a panel at a time.

        Weights that are arguments have no parts. They get a stage if the terms do more than cast
        them, and several results share each one.

        Args:
            tensor: The result of a reduction.

        Returns:
            For each such float, the tensor that unpacks it, and then its parts. Their dimensions
            are the reduce axes on which they depend, and then the spatial ones.

        Raises:
            ScheduleError: If no such float in the terms follows from about half as many bits, or if
                the stage is tensorized.

        Examples:
            >>> X, k = te.placeholder((64,), name="X"), te.reduce_axis((0, 64), name="k")
            >>> W = te.constant(np.ones((3, 64), "uint8"), name="W")
            >>> D = te.compute((3, 64), lambda j, k: (W[j, k] & 15).astype("float32"), name="D")
            >>> Y = te.compute((3,), lambda j: te.sum(X[k] * D[j, k], axis=k), name="Y")
            >>> s = schedules.create_schedule(Y)
            >>> unpacked, words = s.cache_unpacked(Y)
            >>> words
            Tensor('D.part0', shape=(8, 3), dtype=uint32)
            >>> s[unpacked].compute_inline()
        """
        state = self._find(tensor)
        new = tuple(x.outputs[0] for x in narrow.cache_unpacked(self._graph, state))
        self._steps.append(Step("cache_unpacked", None, [state.outputs[0]], {}, new))
        return new

    def to_json(self) -> str:
        """The steps so far, as data for `replay`. It holds no code.

        Returns:
            JSON text, which refers to stages and axes by their positions.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].unroll(B.op.axis[0])
            >>> print(s.to_json())
            {"format":1,"steps":[{"do":"unroll","stage":1,"args":[{"axis":[1,0]}]}]}
        """
        return json.dumps(trace.dump(self._steps, self._graph), separators=(",", ":"))

    def to_python(self) -> str:
        """The steps so far, as Python to read, paste and edit.

        Returns:
            Source that rebuilds the schedule as `s`. It needs `schedules`, `te`, the outputs by
            their names, and any size that a layout mentions.

        Examples:
            >>> A = te.placeholder((10,), name="A")
            >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
            >>> s = schedules.create_schedule(B)
            >>> s[B].vectorize(s[B].split(B.op.axis[0], 4)[1])
            >>> print(s.to_python())
            s = schedules.create_schedule(B.op)
            (i,) = s[B].op.axis
            io, ii = s[B].split(i, factor=4)
            s[B].vectorize(ii)
        """
        return schedule_source(self, Names())

    def __repr__(self) -> str:
        return self.to_python()

    def _record(self, primitive: str, arguments: list[Any], new: StageState) -> Any:
        self._steps.append(Step(primitive, None, arguments, {}, new.outputs))
        return new.outputs if len(new.outputs) > 1 else new.outputs[0]

    def _find(self, key: Source) -> StageState:
        op = key.op if isinstance(key, Tensor) else key
        state = self._graph.find(op) if isinstance(op, Operation) else None
        if state is None:
            outputs = [stage.name for stage in self._graph.outputs]
            raise ScheduleError(f"{key!r} is not part of the schedule of {outputs}.")
        return state


def create_schedule(ops: Source | Sequence[Source]) -> Schedule:
    """The plain schedule of some outputs: each stage whole, in the loops that it was declared with.

    Args:
        ops: One or more outputs, as tensors or operations.

    Returns:
        A schedule with a stage for every tensor that the outputs depend on.

    Raises:
        ScheduleError: If there is no output, if one is a placeholder or a constant, or if a formula
            has more than 20,000 operations.

    Examples:
        >>> A = te.placeholder((9,), name="A")
        >>> B = te.compute((9,), lambda i: A[i] * 2, name="B")
        >>> C = te.compute((8,), lambda i: B[i] + B[i + 1], name="C")
        >>> s = schedules.create_schedule(C)
        >>> s.stages
        [Stage('A', loops=[]), Stage('B', loops=[i]), Stage('C', loops=[i])]
    """
    outputs = [x.op if isinstance(x, Tensor) else x for x in _listed(ops)]
    for op in outputs:
        if not isinstance(op, Operation) or isinstance(op, PlaceholderOp | ConstantOp):
            raise ScheduleError(f"cannot schedule {op!r}: it is not the result of a formula.")
    if not outputs:
        raise ScheduleError("cannot schedule nothing: give at least one output.")
    schedule = Schedule(outputs)
    for op in schedule._graph.declared:
        _check_size(op)
    return schedule


def _check_size(op: Operation) -> None:
    body = op.body if isinstance(op, ComputeOp) else ()
    if (count := sum(isinstance(node, Call) for node in nodes(body))) > MAX_OPERATIONS:
        raise ScheduleError(
            f"cannot schedule '{op.name}': its formula has {count:,} operations, and the limit is "
            f"{MAX_OPERATIONS:,}. Write a long sum with te.reduce_axis, or use several stages."
        )


def replay(ops: Source | Sequence[Source], steps: str) -> Schedule:
    """The schedule that `Schedule.to_json` described, for outputs of the same structure.

    Every step is checked again, so a trace from anywhere gives the right answer or is refused.

    Args:
        ops: The outputs, as for `create_schedule`. Their names and sizes may differ from the
            original.
        steps: The trace.

    Returns:
        A new schedule that has taken those steps.

    Raises:
        ScheduleError: If the trace is malformed or of a later format, or if a step is refused. The
            message says which.

    Examples:
        >>> A = te.placeholder((10,), name="A")
        >>> B = te.compute((10,), lambda i: A[i] * 2, name="B")
        >>> s = schedules.create_schedule(B)
        >>> outer, inner = s[B].split(B.op.axis[0], 4)
        >>> X = te.placeholder((1000,), name="X")
        >>> Y = te.compute((1000,), lambda n: X[n] * 2, name="Y")
        >>> schedules.replay(Y, s.to_json())[Y]
        Stage('Y', loops=[no, ni])
    """
    schedule = create_schedule(ops)
    where = "the trace"
    try:
        data = json.loads(steps)
        if data["format"] > trace.FORMAT:
            raise ScheduleError(
                f"it has format {data['format']}; this release reads up to {trace.FORMAT}."
            )
        for number, step in enumerate(data["steps"], 1):
            where = f"step {number} of the trace"
            _take_step(schedule, step)
    except ScheduleError as error:
        raise ScheduleError(f"{where} was refused: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ScheduleError(
            f"{where} is malformed, or is for another computation: {error!r}"
        ) from None
    return schedule


def _take_step(schedule: Schedule, step: dict[str, Any]) -> None:
    graph, primitive = schedule._graph, step.pop("do")
    arguments = trace.decode(step.pop("args"), graph, schedule.__getitem__)
    if primitive in _SCHEDULE_PRIMITIVES:
        getattr(schedule, primitive)(*arguments, **step)
    elif primitive in _STAGE_PRIMITIVES:
        stage = schedule[graph.stages[step.pop("stage")].op]
        getattr(stage, primitive)(*arguments, **step)
    else:
        raise ScheduleError(f"there is no primitive {primitive!r}.")


def AutoInlineInjective(sch: Schedule) -> None:
    """Inline every stage that has no reduction, under TVM's name for that.

    Outputs stay, as do stages that are scheduled already and those that a scan or an extern needs.

    Args:
        sch: The schedule, which is changed in place.

    Examples:
        >>> A = te.placeholder((9,), name="A")
        >>> B = te.compute((9,), lambda i: A[i] * 2, name="B")
        >>> C = te.compute((8,), lambda i: B[i] + B[i + 1], name="C")
        >>> s = schedules.create_schedule(C)
        >>> schedules.AutoInlineInjective(s)
        >>> schedules.lower(s, [A, C])
        def kernel(A: float32[9], C: float32[8]):
            for i in range(8):
                C[i] = A[i] * 2.0 + A[i + 1] * 2.0
    """
    _inline_where(sch, lambda op: True)


def AutoInlineElemWise(sch: Schedule) -> None:
    """`AutoInlineInjective`, for only those stages that read each tensor at their own indices.

    Args:
        sch: The schedule, which is changed in place.

    Examples:
        >>> A = te.placeholder((4, 4), name="A")
        >>> T = te.compute((4, 4), lambda i, j: A[j, i], name="T")
        >>> E = te.compute((4, 4), lambda i, j: te.exp(T[i, j]), name="E")
        >>> s = schedules.create_schedule(te.compute((4, 4), lambda i, j: E[i, j] + 1))
        >>> schedules.AutoInlineElemWise(s)
        >>> [f"s[{name}].compute_inline()" in s.to_python() for name in "TE"]
        [False, True]
    """
    _inline_where(sch, lambda op: all(Axes(op.axis) == read.operands for read in op.reads))


def _inline_where(schedule: Schedule, suits: Callable[[ComputeOp], bool]) -> None:
    stages = graph_of(schedule).stages
    scheduled = {step.stage for step in schedule._steps}
    for state in stages:
        is_free = not (state in scheduled or state.is_output or state.stored_for or state.attached)
        op = state.op
        if is_free and isinstance(op, ComputeOp) and op.reduction is None and suits(op):
            schedule[op].compute_inline()


def graph_of(schedule: Schedule) -> Graph:
    """The decisions themselves, for the packages that build on this one."""
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"expected a schedule from create_schedule, got {schedule!r}.")
    return schedule._graph


def schedule_source(schedule: Schedule, names: Names) -> str:
    """`to_python`, following source that has given `names` to the declared tensors."""
    return trace.python_source(schedule._steps, schedule._graph, names)


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]
