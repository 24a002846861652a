"""Two changes to a finished graph of gradients: many heads at once, and computing again."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from te.arith import Index
from te.autodiff.formulas import typical
from te.errors import DeclarationError
from te.lang import placeholder
from te.lang.expr import Axis, Expr, rewrite
from te.lang.indexing import int_or_expr
from te.lang.tensor import (
    ComputeOp,
    ConstantOp,
    Operation,
    PlaceholderOp,
    Read,
    ScanOp,
    Tensor,
    axes_of,
    operations,
    spatial_axes,
)
from te.operator.graph import rewired
from te.walk import postorder

# A tensor is not stored if it is this many times the largest argument, and fills a core's cache.
_DWARFS, _LEAST_ELEMENTS = 4, 1 << 18


def for_each_head(
    results: Sequence[Tensor], heads: Mapping[Tensor, Tensor], batch: Sequence[Index]
) -> list[Tensor]:
    """With heads that have more dimensions in front. All that depends on them gets those too."""
    new, ops = dict(heads), operations(x.op for x in results)
    sizes = [int_or_expr(x) for x in batch]
    for scan in (op for op in ops if isinstance(op, ScanOp)):
        if not heads.keys().isdisjoint(x for op in operations([scan]) for x in op.outputs):
            for x in scan.state_placeholder:
                new[x] = placeholder([*sizes, *x.shape], x.dtype, x.name)

    def leading() -> list[Axis]:
        return spatial_axes((f"h{n}" for n in range(len(batch))), batch)

    def batched(x: Tensor) -> Tensor:
        if x in new:
            return new[x]
        axes = axes_of(x)
        return ComputeOp(x.name, [*leading(), *axes], [x(*axes)]).output(0)

    for op in (op for op in ops if not new.keys().isdisjoint(op.input_tensors)):
        if isinstance(op, ComputeOp):
            again: Operation = _with_leading(op, leading(), new)
        elif isinstance(op, ScanOp):
            parts = op.init, op.update, op.state_placeholder
            inits, updates, states = (list(map(batched, x)) for x in parts)
            time = op.time._replace(dimension=op.time.dimension + len(batch))
            again = ScanOp(op.name, inits, updates, states, time)
        else:
            raise DeclarationError(
                f"'{op.name}' is an extern, and so takes one head at a time; give te.gradient a "
                "head with the shape of the output"
            )
        new.update(zip(op.outputs, again.outputs, strict=True))
    return list(map(batched, results))


def _with_leading(op: ComputeOp, axes: Sequence[Axis], new: Mapping[Tensor, Tensor]) -> ComputeOp:
    def redirect(node: Expr, indices: list[Expr]) -> Expr | None:
        if isinstance(node, Read) and node.tensor in new:
            return Read(new[node.tensor], [*axes, *indices], node.safety)
        return None

    return ComputeOp(op.name, [*axes, *op.axis], rewrite(op.body, redirect))


def recomputed(results: Sequence[Tensor]) -> list[Tensor]:
    """With a copy of each huge tensor for each small one that reads it, so that none is stored.

    Attention's scores go into the gradients of the queries, the keys and the values, which sum them
    along different axes. One loop over blocks cannot serve all three, but with scores of its own
    each is a chain for the tuner to fuse. FlashAttention (Dao et al., 2022) recomputes them too.
    """
    ops = operations(x.op for x in results)
    given = (x for op in ops if isinstance(op, PlaceholderOp | ConstantOp) for x in op.outputs)
    least = max(_DWARFS * max(map(_elements, (*given, *results)), default=0), _LEAST_ELEMENTS)
    huge = {op for op in ops if _elements(op.output(0)) >= least}
    inside_scans = {x for op in ops if isinstance(op, ScanOp) for x in (op, *op.cell)}

    def is_cheap(op: Operation) -> bool:
        """A sum of huge tensors would need their neighbours too."""
        reads_huge = any(x.op in huge for x in op.input_tensors)
        return isinstance(op, ComputeOp) and not (op.reduce_axis and reads_huge)

    readers = [op for op in ops if any(x.op in huge for x in op.input_tensors)]
    if not all(map(is_cheap, huge)) or not inside_scans.isdisjoint(readers):
        return list(results)
    new: dict[Tensor, Tensor] = {}
    for op in (op for op in ops if op not in huge):
        own = dict(new)
        for source in postorder([op], lambda x: [y.op for y in x.input_tensors if y.op in huge]):
            again = rewired(source, own)
            if source in huge and again is source and isinstance(source, ComputeOp):
                again = ComputeOp(source.name, source.axis, source.body)
            own.update(zip(source.outputs, again.outputs, strict=True))
        new.update((x, own[x]) for x in op.outputs if own[x] is not x)
    return [new.get(x, x) for x in results]


def _elements(x: Tensor) -> int:
    return math.prod(map(typical, x.extents))
