"""What a schedule has decided so far. Primitives edit it, and lowering reads it.

A stage's loops are the leaves of a small graph of axes, whose edges are its splits and fuses:

    i, j   --split(j, 4)-->   i, jo, ji   --fuse(i, jo)-->   i_jo, ji

Lowering walks that graph both ways. Extents flow from the declared axes down to the loops
(`loop_extents`), and positions flow from the loops back up (`axis_offsets`): if `j` has 8 values,
`i = i_jo // 2` and `j = 4 * (i_jo % 2) + ji`. No extent is final until then, since an attached
stage computes only part of its tensor. This is how classic TVM holds a schedule too.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from schedules.errors import ScheduleError
from schedules.layout import Layout, format_of
from te.arith import ZERO, Index, ceil_div, product, row_major, unravel
from te.lang.expr import Axis
from te.lang.formats import LINEAR
from te.lang.interleaving import position_sources
from te.lang.intrinsic import TensorIntrin
from te.lang.irregular import irregularity
from te.lang.laws import laws_of
from te.lang.shapes import size_variables
from te.lang.tensor import (
    ComputeOp,
    ConstantOp,
    ExternOp,
    Operation,
    ScanOp,
    Tensor,
    axes_of,
    whole_program,
)
from te.walk import postorder

SCOPES = ("global", "shared", "local")


class LoopKind(enum.Enum):
    """How a loop runs. The value is how it is printed."""

    SERIAL = "range"
    REVERSED = "reversed"  # in the loop IR it is serial, and its axis counts down
    UNROLLED = "unrolled"
    VECTORIZED = "vectorized"
    PARALLEL = "parallel"
    BLOCK_X, BLOCK_Y, BLOCK_Z = "blockIdx.x", "blockIdx.y", "blockIdx.z"
    THREAD_X, THREAD_Y, THREAD_Z = "threadIdx.x", "threadIdx.y", "threadIdx.z"
    VIRTUAL = "vthread"

    @property
    def in_words(self) -> str:
        return f"bound to {self.value}" if self in BOUND else self.value


BLOCKS = (LoopKind.BLOCK_X, LoopKind.BLOCK_Y, LoopKind.BLOCK_Z)
THREADS = (LoopKind.THREAD_X, LoopKind.THREAD_Y, LoopKind.THREAD_Z)
WITHIN_BLOCK = (*THREADS, LoopKind.VIRTUAL)
BOUND = (*BLOCKS, *WITHIN_BLOCK)


class Split(NamedTuple):
    """`parent = outer * extent(inner) + inner`. One of `factor` and `nparts` is given."""

    parent: Axis
    outer: Axis
    inner: Axis
    factor: int | None
    nparts: int | None


class Fuse(NamedTuple):
    """`fused` counts through `parts` in row-major order."""

    parts: tuple[Axis, ...]
    fused: Axis


class Attachment(NamedTuple):
    """An attach point: a loop of another stage."""

    stage: StageState
    axis: Axis


class Alignment(NamedTuple):
    """The arguments of `storage_align`."""

    factor: int
    offset: int
    swizzles: bool


class PrefetchRequest(NamedTuple):
    tensor: Tensor
    axis: Axis
    distance: int


@dataclass(eq=False)
class StageState:
    """One operation's loops and storage.

    `op` holds the current formula, which caching and rfactor replace. Readers go on naming
    `outputs`, the tensors of the operation that the stage began as.
    """

    position: int
    op: Operation
    outputs: tuple[Tensor, ...]
    is_output: bool = False
    is_update: bool = False  # of a scan
    stored_for: Operation | None = None  # the scan or extern that needs it whole, as it is
    axes: list[Axis] = field(default_factory=list)  # all it has ever had; traces index this
    loops: list[Axis] = field(default_factory=list)  # the current ones, outermost first
    relations: list[Split | Fuse] = field(default_factory=list)
    kinds: dict[Axis, LoopKind] = field(default_factory=dict)
    inlined: bool = False
    attachment: Attachment | None = None
    attached: list[StageState] = field(default_factory=list)  # the stages inside its loops
    scope: str = "global"
    pipeline_stages: int = 1  # the buffers that it is filled into by turns
    slides: bool = False  # along its attach point
    # If it unpacks constants, at each call: for each dimension, the elements that share a word.
    unpacking_periods: tuple[int, ...] | None = None
    layout: Layout | None = None
    # The outputs of an extern have a shape each, and so a layout each.
    output_layouts: dict[Tensor, Layout] = field(default_factory=dict)
    alignments: dict[Axis, Alignment] = field(default_factory=dict)
    prefetches: list[PrefetchRequest] = field(default_factory=list)
    unroll_limits: dict[Axis, int] = field(default_factory=dict)
    intrinsic: tuple[Axis, TensorIntrin] | None = None  # in place of that loop and those inside

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def formula(self) -> ComputeOp:
        """`op`, of a stage that is known to have loops."""
        assert isinstance(self.op, ComputeOp)
        return self.op

    @property
    def stored_axes(self) -> tuple[Axis, ...]:
        """The spatial axes that the loops derive from."""
        return self.layout.stored_axes if self.layout else self.op.axis

    @property
    def plain_loops(self) -> list[Axis]:
        """Its loops before any is scheduled. A scatter's terms come first, and its places last."""
        spatial, terms = self.stored_axes, self.op.reduce_axis
        if not ((found := irregularity(self.op)) and found.places):
            return [*spatial, *terms]
        return [*terms, *sorted(spatial, key=lambda axis: axis not in found.deciding)]

    @property
    def time_axis(self) -> Axis | None:
        """That of a scan's update, along which it is computed a row at a time."""
        scan = self.stored_for if self.is_update else None
        return self.op.axis[scan.time.dimension] if isinstance(scan, ScanOp) else None

    @property
    def tensorized_loops(self) -> dict[Axis, None]:
        if not self.intrinsic:
            return {}
        first = position_of(self.intrinsic[0], self.loops)
        return dict.fromkeys(self.loops[first:])

    def layout_of(self, tensor: Tensor) -> Layout | None:
        return self.output_layouts.get(tensor, self.layout)

    def stored_extents(self, tensor: Tensor) -> tuple[Index, ...]:
        layout = self.layout_of(tensor)
        return tuple(x.extent for x in layout.stored_axes) if layout else tensor.extents

    def lay_out(self, layout: Layout) -> None:
        self.layout = layout
        self.axes += layout.stored_axes
        if isinstance(self.op, ComputeOp):
            self.loops = [*layout.stored_axes, *(x for x in self.loops if x.is_reduction)]
            if (found := irregularity(self.op)) and found.places:
                self.loops.sort(key=lambda axis: not axis.is_reduction)

    def attached_at(self, axis: Axis) -> list[StageState]:
        return [x for x in self.attached if x.attachment and x.attachment.axis is axis]

    def move_attached(self, old: Axis, new: Axis) -> None:
        for producer in self.attached_at(old):
            producer.attachment = Attachment(self, new)

    def use_of(self, axis: Axis, attached_can_move: bool = False) -> str | None:
        """What depends on this loop staying as it is, in words."""
        if axis in self.tensorized_loops:
            return "it is tensorized"
        if axis in self.kinds:
            return f"it is already {self.kinds[axis].in_words}"
        if not attached_can_move and (producers := self.attached_at(axis)):
            return f"'{producers[0].name}' is computed at it"
        if axis in self.unroll_limits or any(x.axis is axis for x in self.prefetches):
            return "it carries a pragma or a prefetch"
        return None


class Graph:
    """The stages of a schedule, in the order in which they were made."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.stages: list[StageState] = []
        self._by_op: dict[Operation, StageState] = {}
        self.declared = whole_program(outputs)
        for op in self.declared:
            self.add(op)
        self.outputs = [self._by_op[op] for op in dict.fromkeys(outputs)]
        for stage in self.outputs:
            stage.is_output = True
        for op in self.declared:
            if isinstance(op, ScanOp | ExternOp):
                self._pin_arguments(op)
            for tensor in op.update if isinstance(op, ScanOp) else ():
                self.producer(tensor).is_update = True

    def _pin_arguments(self, op: ScanOp | ExternOp) -> None:
        """A scan or an extern decides how its inputs and outputs are stored."""
        in_scan = [(tensor, LINEAR) for tensor in (*op.input_tensors, *op.outputs)]
        wanted = zip(op.arguments, op.formats, strict=True) if isinstance(op, ExternOp) else in_scan
        for tensor, name in wanted:
            stage = self.producer(tensor)
            if tensor.op is op:
                if name != LINEAR:
                    stage.output_layouts[tensor] = Layout.named(axes_of(tensor), name)
            elif stage.stored_for and (held := format_of(stage.layout_of(tensor))) != name:
                raise ScheduleError(
                    f"'{op.name}' needs '{tensor.name}' in format {name}, but "
                    f"'{stage.stored_for.name}' has it in {held}. Add a stage that copies it."
                )
            elif not stage.stored_for and name != LINEAR:
                stage.lay_out(Layout.named(stage.op.axis or axes_of(tensor), name))
            stage.stored_for = op

    def add(self, op: Operation) -> StageState:
        axes = [*op.axis, *op.reduce_axis]
        stage = StageState(len(self.stages), op, op.outputs, axes=axes)
        stage.loops = stage.plain_loops
        self.stages.append(stage)
        self._by_op[op] = stage
        return stage

    def set_formula(self, stage: StageState, op: Operation) -> None:
        op.tag, op.attrs = stage.op.tag, stage.op.attrs or {}
        stage.op = op
        self._by_op[op] = stage

    def find(self, op: Operation) -> StageState | None:
        return self._by_op.get(op)

    def producer(self, tensor: Tensor) -> StageState:
        return self._by_op[tensor.op]

    def inputs(self, stage: StageState) -> list[StageState]:
        return [self._by_op[tensor.op] for tensor in stage.op.input_tensors]

    def in_order(self) -> list[StageState]:
        """Producers first."""
        return postorder(self.outputs, self.inputs)

    def scans(self) -> list[ScanOp]:
        return [stage.op for stage in self.stages if isinstance(stage.op, ScanOp)]

    def cell(self, scan: ScanOp) -> list[StageState]:
        """The stages that run once for each row of a scan, as they now stand; producers first."""
        recurrent = {self.producer(tensor) for tensor in (*scan.state_placeholder, *scan.update)}
        order = postorder(
            map(self.producer, scan.update),
            lambda stage: self.inputs(stage) if isinstance(stage.op, ComputeOp) else (),
        )
        formulas = [stage for stage in order if isinstance(stage.op, ComputeOp)]
        for stage in formulas:
            if stage.formula.needs_a_scan or recurrent.intersection(self.inputs(stage)):
                recurrent.add(stage)
        return [stage for stage in formulas if stage in recurrent]

    def constant_stages(self, passed: Collection[Tensor]) -> set[StageState]:
        """The stages that are the same at every call of a kernel whose arguments are `passed`."""
        found: set[StageState] = set()
        for stage in self.in_order():
            if not isinstance(stage.op, ComputeOp | ConstantOp) or any(
                x in passed for x in stage.outputs
            ):
                continue
            if stage.unpacking_periods is not None:
                continue
            symbolic = any(extent.terms for extent in stage.stored_extents(stage.outputs[0]))
            if found.issuperset(self.inputs(stage)) and not (
                symbolic or stage.is_update or size_variables([stage.op])
            ):
                found.add(stage)
        return found

    def feeds(self, producer: StageState, consumer: StageState) -> bool:
        """Whether `consumer` reads `producer`, directly or through other stages."""
        pending, seen = [consumer], {consumer}
        for stage in pending:
            for source in self.inputs(stage):
                if source is producer:
                    return True
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
        return False


def split_extents(extent: Index, factor: int | None, nparts: int | None) -> tuple[Index, Index]:
    """The outer and inner extents. Neither exceeds a parent whose extent is known."""
    given = factor or nparts or 1
    given = min(given, extent.value or given)
    rest = ceil_div(extent, given)
    return (rest, Index.of(given)) if factor else (Index.of(given), rest)


def loop_extents(
    relations: Sequence[Split | Fuse], roots: Mapping[Axis, Index]
) -> dict[Axis, Index]:
    """The extent of every axis, from those of the root axes."""
    extents = dict(roots)
    for relation in relations:
        if isinstance(relation, Split):
            halves = split_extents(extents[relation.parent], relation.factor, relation.nparts)
            extents[relation.outer], extents[relation.inner] = halves
        else:
            extents[relation.fused] = product(extents[part] for part in relation.parts)
    return extents


def axis_offsets(
    relations: Sequence[Split | Fuse], extents: Mapping[Axis, Index], loops: Mapping[Axis, Index]
) -> tuple[dict[Axis, Index], list[Index]]:
    """How far along every axis the loops are, and guards that are negative past an axis's end."""
    offsets, guards = dict(loops), []
    for relation in reversed(relations):
        if isinstance(relation, Split):
            parent, outer, inner, _, _ = relation
            offsets[parent] = offsets[outer] * extents[inner] + offsets[inner]
            if extents[outer] * extents[inner] - extents[parent] != ZERO:
                guards.append(extents[parent] - 1 - offsets[parent])
        else:
            digits = unravel(offsets[relation.fused], [extents[part] for part in relation.parts])
            offsets.update(zip(relation.parts, digits, strict=True))
    return offsets, guards


def loop_offsets(
    relations: Sequence[Split | Fuse], extents: Mapping[Axis, Index], roots: Mapping[Axis, Index]
) -> dict[Axis, Index]:
    """The reverse of `axis_offsets`: where each loop stands when these root axes stand here."""
    offsets = dict(roots)
    for relation in relations:
        if isinstance(relation, Split) and relation.parent in offsets:
            whole, size = offsets[relation.parent], extents[relation.inner]
            offsets[relation.outer], offsets[relation.inner] = whole // size, whole % size
        elif isinstance(relation, Fuse) and all(part in offsets for part in relation.parts):
            shape = [extents[part] for part in relation.parts]
            offsets[relation.fused] = row_major([offsets[part] for part in relation.parts], shape)
    return offsets


def position_of(axis: Axis, axes: Sequence[Axis]) -> int:
    return next(n for n, other in enumerate(axes) if other is axis)


def takes_atomic_updates(op: Operation) -> bool:
    """Whether it is a scatter of one result in any order, or one whose last update wins."""
    found = irregularity(op)
    if not (found and found.places and isinstance(op, ComputeOp)) or op.reduction is None:
        return False
    if len(op.reduction.sources) == 1:
        return len(op.body) == 1 and laws_of(op.reduction).commutes
    return op.reduction.reducer.follows_first and 0 in position_sources(op.reduction)
