"""Narrow constants: weights that stay in few bits until a reduction reads them.

What follows from constants alone is computed at build. For weights that are widened, that is the
wrong time, since a product with few rows takes as long as reading them:

    D[n, k] = (float32(W[n, k // 2] >> k % 2 * 4 & 15) - 8) * S[n, k // 32]
    Y[m, n] = sum(X[m, k] * D[n, k])

So the formula of each constant operand is cut where the fewest bits cross. The *parts* below the
cut are computed at build, and the *unpacker* above it at each call:

    part0[w, n]     = the nibbles at k = 8 * w, ..., 8 * w + 7, in one uint32
    part1[b, n]     = S[n, b]
    unpacked[k, n]  = (float32(part0[k // 8, n] >> k % 8 * 4 & 15) - 8) * part1[k // 32, n]

The bits of a value follow from its range, and its number of elements from the quotients through
which it sees each axis. So it does not matter how the author packed the weights, or spelled their
unpacking. A word holds successive terms of the sum, so a vector of words along n is loaded once,
and serves eight steps with no shuffle. No value changes.

Weights that are arguments stay as they are, and get only an unpacker.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from schedules.dataflow import element_of, substitute
from schedules.errors import ScheduleError
from schedules.state import Graph, StageState
from te.arith import ONE, ZERO, Div, Index, Var
from te.lang import dtypes
from te.lang.expr import Axis, Call, Const, Expr, Op, Size, call, converted, nodes, rewrite
from te.lang.indexing import exact_index
from te.lang.opcodes import TRANSCENDENTALS
from te.lang.ranges import RULES, Range, formula_ranges, holding
from te.lang.sharing import merged
from te.lang.tensor import ComputeOp, Read, Safety, spatial_axes
from te.walk import postorder

_WORD_BITS, _FIELD_BITS = 32, (2, 4)
# More than this, or one of these, takes longer than reading the wide value would.
_MOST_OPERATIONS = 12
_SLOW = TRANSCENDENTALS | {Op.FLOORDIV, Op.MOD, Op.FMOD, Op.SQRT}
_LARGEST_TABLE = 32  # elements, which stay in registers
_LARGEST_EXPANSION = 400  # nodes
_NEGLIGIBLE = 1 / 64  # of the wide operand's bits: a part this small is not worth cutting further


class Part(NamedTuple):
    """A value to store. It changes once in each `grain` of an axis.

    If it is packed, each word has fields of so many `bits` for successive places `along` an axis.
    """

    value: Expr
    grains: Mapping[Axis, int]
    bits: int
    along: Axis | None = None

    @property
    def shape(self) -> list[int]:
        return [-(-int(axis.extent) // grain) for axis, grain in self.grains.items()]

    @property
    def size_bits(self) -> int:
        return math.prod(self.shape) * self.bits


class Operand(NamedTuple):
    """A `node` of a reduction's term, as it would be stored `wide`, and its narrow parts."""

    node: Expr
    wide: Part
    parts: Sequence[Part]
    ranges: Mapping[Expr, Range]
    is_constant: bool


def narrow_operands(graph: Graph, stage: StageState) -> list[Operand]:
    """The floats in a stage's terms that follow from about half as many bits, or fewer."""
    if not isinstance(op := stage.op, ComputeOp) or op.reduction is None:
        return []
    constant = graph.constant_stages([x for output in graph.outputs for x in output.outputs])
    if stage in constant:
        return []
    axes = [x for x in (*op.reduce_axis, *op.axis) if x.start == ZERO and x.extent.value]
    long = {axis for axis in op.axis if axis.extent != ONE}

    def is_constant(node: Expr) -> bool:
        return all(graph.producer(x.tensor) in constant for x in _reads(node))

    def is_operand(node: Expr) -> bool:
        if node.dtype not in ("float32", "float64") or not node.reads_data:
            return False
        symbols = {x for x in nodes([node]) if isinstance(x, Axis | Size)}
        # A stage of its own would only repeat the work for what no two results share.
        return symbols <= set(axes) and (is_constant(node) or not long <= symbols)

    found = []
    terms = postorder(op.reduction.sources, lambda x: () if is_operand(x) else x.operands)
    for node in filter(is_operand, terms):
        if is_fixed := is_constant(node):
            value = _with_float_differences(_expanded(graph, node))
        elif isinstance(node, Read) or all(isinstance(x, Read) for x in node.operands):
            continue  # as cheap as a copy would be
        else:
            value = _with_safe_lookups(node)
        if value.needs_guard or not value.reads_data:  # a table of indices alone has no weights
            continue
        ranges = formula_ranges([value])
        wide, parts = _cut(value, axes, ranges)
        bits = sum(part.size_bits for part in parts)
        # Windows that overlap, as in `W[i + k]`, would grow. A few scales do not spoil 16 bits.
        if bits <= 2 * _bits_read(value) and bits <= wide.size_bits * (1 / 2 + 4 * _NEGLIGIBLE):
            found.append(Operand(node, wide, parts if is_fixed else [], ranges, is_fixed))
    return found


def cache_unpacked(graph: Graph, stage: StageState) -> list[StageState]:
    """Returns the new stages: each operand's unpacker, followed by its parts."""
    if stage.intrinsic or not (operands := narrow_operands(graph, stage)):
        why = "it is tensorized. Do that afterwards"
        if not stage.intrinsic:
            why = "it has no reduction whose terms make floats of narrower weights"
        raise ScheduleError(f"cannot cache what '{stage.name}' unpacks: {why}.")
    new: list[StageState] = []
    unpacked: dict[Expr, Expr] = {}
    for operand in operands:
        name = _reads(operand.node)[0].tensor.name
        stored = [
            _store(graph, f"{name}.part{n}", part, operand.ranges.get(part.value))
            for n, part in enumerate(operand.parts)
        ]
        loads = {x.value: load for x, (_, load) in zip(operand.parts, stored, strict=True)}
        wide = operand.wide._replace(value=_replaced([operand.wide.value], loads)[0])
        unpacker, unpacked[operand.node] = _store(graph, f"{name}.unpacked", wide, None)
        if operand.is_constant:
            unpacker.unpacking_periods = tuple(
                max(_WORD_BITS // x.bits if x.along is axis else 1 for x in operand.parts)
                for axis in wide.grains
            )
        new += [unpacker, *(part for part, _ in stored)]
    op = stage.formula
    graph.set_formula(stage, ComputeOp(op.name, op.axis, _replaced(op.body, unpacked)))
    return new


def _reads(value: Expr) -> list[Read]:
    return [x for x in nodes([value]) if isinstance(x, Read)]


def _replaced(roots: Sequence[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    return rewrite(roots, lambda node, _: values.get(node))


def _expanded(graph: Graph, value: Expr) -> Expr:
    """With the formulas of the stages that it reads, as far as those are plain and unscheduled."""

    def element(node: Expr, operands: list[Expr]) -> Expr | None:
        if not isinstance(node, Read) or node.needs_guard:
            return None
        source = graph.producer(node.tensor)
        if not isinstance(op := source.op, ComputeOp) or op.reduction is not None:
            return None
        if source.relations or source.kinds or source.layout or source.attachment:
            return None
        if any(x.reads_data for x in operands):
            return None
        found = _with_safe_lookups(element_of(op, Read(node.tensor, operands)))
        return None if found.needs_guard else found

    value = _with_safe_lookups(value)
    while True:
        [deeper] = rewrite([value], element)
        if deeper is value or len(nodes([deeper])) > _LARGEST_EXPANSION:
            return merged([value])[0]
        value = deeper


def _with_safe_lookups(value: Expr) -> Expr:
    """`Table[W[k] & 15]` needs no check. A remainder shows that to the index arithmetic."""

    def proved(node: Expr, operands: list[Expr]) -> Expr | None:
        if not (isinstance(node, Read) and node.safety is Safety.CHECKED and len(operands) == 1):
            return None
        held, length = formula_ranges(operands)[operands[0]], node.tensor.extents[0].value
        if length is None or held.low < 0 or held.high >= length:
            return None
        return Read(node.tensor, [converted(operands[0], dtypes.INDEX) % length])

    return rewrite([value], proved)[0] if value.needs_guard else value


def _with_float_differences(value: Expr) -> Expr:
    """`float(q - zero)` as `float(q) - float(zero)`, which is exact, and may look `q` up."""
    ranges = formula_ranges([value])

    def distributed(node: Expr, _: list[Expr]) -> Expr | None:
        match node:
            case Call(op=Op.CAST, dtype="float32", operands=[Call(op=Op.SUB, operands=[a, b])]) if (
                a in ranges and a.reads_data and b.reads_data
            ):
                exact = RULES[Op.SUB](ranges[a], ranges[b])
                if exact and exact.fits(a.dtype) and (exact | ranges[a] | ranges[b]).fits("int16"):
                    return converted(a, node.dtype) - converted(b, node.dtype)
        return None

    return rewrite([value], distributed)[0]


def _cut(root: Expr, axes: Sequence[Axis], ranges: Mapping[Expr, Range]) -> tuple[Part, list[Part]]:
    """The root as one part, and the parts of the fewest bits from which it follows cheaply."""
    wide = _part(root, axes, None)
    best: dict[Expr, dict[Expr, Part]] = {}
    above: dict[Expr, set[Expr]] = {}  # the operations between a node and its best parts
    for node in nodes([root]):
        best[node], above[node] = {}, set()
        if not node.reads_data:
            continue
        whole = _part(node, axes, ranges.get(node))
        best[node] = {node: whole}
        if whole.along is not None or whole.size_bits <= wide.size_bits * _NEGLIGIBLE:
            continue
        parts = {x: part for operand in node.operands for x, part in best[operand].items()}
        work = {node}.union(*(above[operand] for operand in node.operands))
        is_smaller = sum(x.size_bits for x in parts.values()) < whole.size_bits
        if is_smaller and is_cheap(node) and len(work) <= _MOST_OPERATIONS:
            best[node], above[node] = parts, work
    return wide, list(best[root].values())


def is_cheap(node: Expr) -> bool:
    """Whether an operation on data, or a read, takes only an instruction or two."""
    if isinstance(node, Read):
        is_lookup = len(node.operands) == 1 and node.operands[0].reads_data
        return is_lookup and node.tensor.extents[0].high <= _LARGEST_TABLE
    assert isinstance(node, Call)
    by_literal = node.dtype in dtypes.INTEGERS and isinstance(node.operands[-1], Const)
    return node.op not in _SLOW or by_literal


def _part(value: Expr, axes: Sequence[Axis], held: Range | None) -> Part:
    indices = [x for x in map(exact_index, _outermost_indices(value)) if x is not None]
    grains = {x: grain for x in axes if (grain := _grain(indices, x)) < int(x.extent)}
    if held is None or value.dtype == "bool":
        return Part(value, grains, 8 * dtypes.size_of(value.dtype))
    terms = [axis for axis, grain in grains.items() if axis.is_reduction and grain == 1]
    is_per_term = all(x in set(terms) for x in axes if x.is_reduction and int(x.extent) > 1)
    for bits in _FIELD_BITS if terms and is_per_term else ():
        fields = _WORD_BITS // bits
        # The innermost axis that wastes little of its last word.
        along = [x for x in terms if int(x.extent) % fields == 0 or int(x.extent) > 4 * fields]
        if along and held.high - held.low < 1 << bits:
            return Part(value, grains, bits, along[-1])
    return Part(value, grains, 8 * dtypes.size_of(holding(held)))


def _outermost_indices(value: Expr) -> list[Expr]:
    def inside(node: Expr) -> Sequence[Expr]:
        return node.operands if exact_index(node) is None else ()

    return postorder([value], inside)


def _grain(indices: Sequence[Index], axis: Axis) -> int:
    """The longest runs of an axis within which none of the indices changes."""
    moving, extent = [x for x in indices if axis.var in x.variables], int(axis.extent)
    atoms = postorder(
        (atom for index in moving for atom in index.terms),
        lambda atom: [x for operand in getattr(atom, "operands", ()) for x in operand.terms],
    )
    divisors = {max(x.operands[1].value or 1, 1) for x in atoms if isinstance(x, Div)}
    for grain in sorted(divisors | {extent}, reverse=True):
        run, within = Var("run", 0, (extent - 1) // grain), Var("within", 0, grain - 1)
        place = {axis.var: run.index * grain + within.index}
        if all(within not in x.substitute(place).variables for x in moving):
            return grain
    return 1


def _bits_read(value: Expr) -> float:
    tensors = {x.tensor for x in _reads(value)}
    return sum(8 * dtypes.size_of(x.dtype) * math.prod(n.high for n in x.extents) for x in tensors)


def _store(graph: Graph, name: str, part: Part, held: Range | None) -> tuple[StageState, Expr]:
    """A stage that holds a part, and the part's value in terms of it."""
    value, along, fields = part.value, part.along, _WORD_BITS // part.bits
    steps = {axis: fields if axis is along else grain for axis, grain in part.grains.items()}
    shape = [Index.of(-(-int(axis.extent) // step)) for axis, step in steps.items()]
    own = spatial_axes((axis.name for axis in steps), shape)
    start: dict[Axis, Expr] = {
        x: Const(0, dtypes.INDEX) for x in nodes([value]) if isinstance(x, Axis)
    }
    start |= {x: y if n == 1 else y * n for (x, n), y in zip(steps.items(), own, strict=True)}
    place = [axis if step == 1 else axis // step for axis, step in steps.items()]

    if along is None or held is None:
        dtype = value.dtype if held is None or value.dtype == "bool" else holding(held)
        stage = graph.add(ComputeOp(name, own, substitute([converted(value, dtype)], start)))
        return stage, converted(Read(stage.outputs[0], place), value.dtype)

    def field(n: int) -> Expr:
        at = start[along] + n
        if int(along.extent) % fields:
            at = call(Op.MIN, at, int(along.extent) - 1)
        [element] = substitute([value], start | {along: at})
        return converted(element - held.low if held.low else element, "uint32") << n * part.bits

    word = functools.reduce(operator.or_, map(field, range(fields)))
    stage = graph.add(ComputeOp(name, own, [word]))
    shift = converted(along % fields * part.bits, "uint32")
    number = converted(Read(stage.outputs[0], place) >> shift & (1 << part.bits) - 1, "int32")
    if not held.fits("int32"):
        number = converted(number, value.dtype)
    return stage, converted(number + held.low if held.low else number, value.dtype)
