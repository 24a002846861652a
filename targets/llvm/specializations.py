"""More code for a compiled schedule, for arrays that are not dense or not distinct.

The code that `build` makes takes dense arrays that do not overlap. Where other inputs would have
to be copied, the same loops are compiled again, on first need, for their `Arrangement`:

    kernel(q, cache[:, :n])    strides {(1, 0): 524288}    argument 1 has that stride along axis 0
    kernel(x, g, x)            targets {0: 2}              argument 0 is the very array of output 2

A stride starts as a constant, since that keeps transposing loads and the addresses of a tile as
cheap as in dense code. Once a second value of it has come, it is passed at run time. So the number
of compilations does not grow with the number of sizes or strides. `torch.compile` treats sizes in
the same way, which it calls automatic dynamic shapes.

Nothing here takes a lock. Threads that meet a new arrangement together may each compile it.
"""

from __future__ import annotations

from collections.abc import Hashable, Set
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from schedules.errors import ScheduleError
from schedules.lower import ir
from schedules.lower.cpu.rows import load_by_rows
from schedules.lower.overwriting import can_overwrite, overwriting
from schedules.lower.program import Program
from schedules.lower.views import Strides, must_be_dense, with_strides
from schedules.schedule import graph_of
from targets.compilation import Compilation
from targets.llvm.description import CpuDescription
from targets.llvm.executable import CpuExecutable, compile_program
from te.arith import Index
from te.lang.dtypes import Array
from te.lang.shapes import Sizes, concrete_shape

# All arrangements start from the loops after it, and so have the same scratch.
LAST_SHARED_PASS = "keep_scratch_in_outputs"


class Arrangement(NamedTuple):
    """How arguments, by position, differ from dense and distinct arrays."""

    strides: tuple[tuple[int, int, int], ...] = ()
    """An input, an axis, and a stride in elements that does not follow from the next axis."""
    targets: tuple[tuple[int, int], ...] = ()
    """An input, and the output that is the same array."""

    def without(self, inputs: Set[int]) -> Arrangement:
        """Once some inputs have been copied."""
        strides = tuple(x for x in self.strides if x[0] not in inputs)
        return Arrangement(strides, tuple(x for x in self.targets if x[0] not in inputs))


class BoundCode(NamedTuple):
    """Loaded code, and what a call passes to it besides the arrays."""

    executable: CpuExecutable
    sizes: list[int]
    workspace: int


class Specializations:
    """The code of one compiled schedule, for each arrangement that it has met."""

    def __init__(self, cpu: CpuDescription, code: Compilation) -> None:
        self._cpu, self._code = cpu, code
        self.dense = CpuExecutable(code.binary, graph_of(code.schedule))
        self._proofs: dict[tuple[int, int], bool] = {}
        self._strides: dict[Hashable, Strides] = {}
        # None is ever dropped, since a sequence's table has only the address of its code.
        self._loaded: dict[Hashable, tuple[Index, CpuExecutable] | None] = {}

    def takes_view(self, position: int, shape: tuple[int, ...], sizes: Sizes) -> bool:
        """Whether an input may be a view. A layer may read an engine's input in another shape."""
        buffer = self._program.arguments[position]
        return buffer not in self._must_be_dense and concrete_shape(buffer.shape, sizes) == shape

    def overwrites(self, source: int, target: int) -> bool:
        """Whether an input may be the array of an output."""
        if (source, target) not in self._proofs:
            self._proofs[source, target] = can_overwrite(self._program, source, target)
        return self._proofs[source, target]

    def bound(self, arrangement: Arrangement, sizes: Sizes) -> BoundCode | None:
        """The code for an arrangement; None if it would break a limit that the dense code keeps."""
        dense = BoundCode(self.dense, *self._code.bind(sizes))
        if not any(arrangement):
            return dense
        actual = {(position, axis): x for position, axis, x in arrangement.strides}
        pattern = tuple(actual), arrangement.targets
        before = self._strides.get(pattern, actual)
        strides = {key: x if x == before[key] else None for key, x in actual.items()}
        self._strides[pattern] = strides
        if (key := (pattern, *strides.values())) not in self._loaded:
            self._loaded.setdefault(key, self._load(strides, dict(arrangement.targets)))
        if (loaded := self._loaded[key]) is None or loaded[0].at(sizes) > dense.workspace:
            return None
        numbers = [sizes[var] for var in self._program.sizes]
        numbers += [actual[key] for key, x in strides.items() if x is None]
        return BoundCode(loaded[1], numbers, dense.workspace)

    @cached_property
    def _program(self) -> Program:
        code = self._code
        return code.assembled or self._cpu.pipeline.lower(
            code.schedule, code.args, LAST_SHARED_PASS
        )

    @cached_property
    def _must_be_dense(self) -> set[ir.Buffer]:
        return must_be_dense(self._program)

    def _load(
        self, strides: Strides, targets: dict[int, int]
    ) -> tuple[Index, CpuExecutable] | None:
        """The bytes of workspace, and the code."""
        program = overwriting(with_strides(self._program, strides), targets)
        program = replace(program, prepare=ir.NOTHING)  # the dense code has done that work
        try:
            program = self._cpu.pipeline.run(program)
            program = replace(program, body=load_by_rows(program.body))
            code = compile_program(program, self._code.schedule, self._code.args, self._cpu)
        except ScheduleError:  # fewer loads are speculatable, so branches repeat more operations
            return None
        return code.workspace, CpuExecutable(code.binary, graph_of(code.schedule))


def irregular_strides(array: Array) -> dict[int, int] | None:
    """By axis and in elements, the strides that do not follow from the next axis.

    None if the last axis is not contiguous, or the elements cannot be loaded as they are.
    """
    if not array.dtype.isnative:
        return None
    found, dense = {}, array.itemsize
    for axis in reversed(range(array.ndim if array.size else 0)):
        extent, stride = array.shape[axis], array.strides[axis]
        if extent > 1 and stride != dense:
            if axis == array.ndim - 1 or stride % array.itemsize:
                return None
            found[axis], dense = stride // array.itemsize, stride
        dense *= extent
    return found
