"""Declaring sizes, axes and tensors. Each is checked where it is declared."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import numpy.typing as npt

from te.arith import ZERO, Index, Max, Min, lowest, maximum, minimum
from te.errors import DeclarationError
from te.lang import dtypes
from te.lang.bounds import with_proved_reads
from te.lang.dlpack import from_dlpack, is_foreign_tensor
from te.lang.expr import REFUSED_INDEX, Axis, Const, Expr, ExprLike, Size, as_expr, converted, nodes
from te.lang.indexing import as_extent, as_index, exact_index
from te.lang.meaning import cast
from te.lang.ragged import RaggedAxis, with_ragged_axes
from te.lang.reductions import Reduce, ReducerOperand
from te.lang.sharing import merged
from te.lang.tensor import ComputeOp, ConstantOp, Operation, PlaceholderOp, Tensor, spatial_axes
from te.lang.traps import warn_of_traps
from te.walk import postorder

MAX_RANK = 24
MAX_ELEMENTS = 2**56

Shape = Sequence[ExprLike] | ExprLike


_TAG: ContextVar[str] = ContextVar("tag", default="")


def var(name: str = "n", dtype: npt.DTypeLike = "int64") -> Size:
    """A symbolic size: an extent that is bound from the shapes of the arrays at each call.

    One kernel then serves every size, 0 included. A size must follow from an argument's extent that
    is linear in it, such as `n` or `2 * n + 1`.

    Args:
        name: Its name in messages and printed code. Two sizes of one name are still two.
        dtype: Any integer dtype. The size is int64 all the same.

    Returns:
        An expression, for use in shapes and formulas.

    Raises:
        DeclarationError: `dtype` is not an integer.

    Examples:
        >>> n = te.var("n")
        >>> V = te.placeholder((n,))
        >>> D = te.compute((n - 1,), lambda i: V[i + 1] - V[i])
        >>> te.evaluate(D, {V: [1, 4, 9]}).tolist()
        [3.0, 5.0]
    """
    if dtypes.canonical(dtype) not in dtypes.INTEGERS:
        raise DeclarationError(
            f"te.var('{name}') is an extent, so it cannot be {dtype}; "
            "pass a scalar as te.placeholder((), dtype)"
        )
    return Size(str(name))


def size_var(name: str = "size", dtype: npt.DTypeLike = "int64") -> Size:
    """A symbolic size: `te.var`, under TVM's name for one that is never negative. Here none is.

    Args:
        name: Its name in messages and printed code.
        dtype: Any integer dtype. The size is int64 all the same.

    Returns:
        An expression, for use in shapes and formulas.

    Raises:
        DeclarationError: `dtype` is not an integer.

    Examples:
        >>> te.placeholder((te.size_var("batch"), 3)).shape
        (batch, 3)
    """
    return var(name, dtype)


def const(value: float, dtype: npt.DTypeLike | None = None) -> Expr:
    """A literal of a fixed dtype. A bare Python number instead takes the dtype of what it meets.

    Args:
        value: A number.
        dtype: By default NumPy's for that number: bool, int64 or float64 for one of Python's.

    Returns:
        An expression.

    Raises:
        DeclarationError: The number does not fit an integer dtype.

    Examples:
        >>> A = te.placeholder((4,), "int8")
        >>> (A[0] + 1).dtype, (A[0] + te.const(1, "int32")).dtype
        ('int8', 'int32')
    """
    if dtype is None:
        return as_expr(value)
    if not isinstance(value, int | float | np.generic):
        return as_expr(value).astype(dtype)
    number = value.item() if isinstance(value, np.generic) else value
    return Const(number, dtypes.canonical(dtype)).astype(dtype)


def min_value(dtype: npt.DTypeLike) -> Expr:
    """The least value of a dtype, which is the identity of `te.max`.

    Args:
        dtype: Any dtype.

    Returns:
        A literal: the least integer, or minus infinity.

    Examples:
        >>> te.min_value("int8")
        te.const(-128, "int8")
    """
    return const(dtypes.extremes(dtypes.canonical(dtype))[0], dtype)


def max_value(dtype: npt.DTypeLike) -> Expr:
    """The greatest value of a dtype, which is the identity of `te.min`.

    Args:
        dtype: Any dtype.

    Returns:
        A literal: the greatest integer, or infinity.

    Examples:
        >>> te.max_value("int8")
        te.const(127, "int8")
    """
    return const(dtypes.extremes(dtypes.canonical(dtype))[1], dtype)


def placeholder(
    shape: Shape, dtype: npt.DTypeLike | None = None, name: str = "placeholder"
) -> Tensor:
    """An input of the kernel.

    Args:
        shape: Its extents: ints, or arithmetic on symbolic sizes. `()` is a scalar.
        dtype: Its elements' type, float32 by default.
        name: Its name in messages and printed code.

    Returns:
        A tensor.

    Raises:
        DeclarationError: An extent is negative or not whole, the dtype is not supported, or the
            tensor has over 24 dimensions or `2**56` elements.

    Examples:
        >>> te.placeholder((2, 3), "int8", name="A")
        Tensor('A', shape=(2, 3), dtype=int8)
    """
    dtype = "float32" if dtype is None else dtypes.canonical(dtype)
    return PlaceholderOp(str(name), checked_shape(shape, name), dtype).output(0)


def constant(
    value: npt.ArrayLike, dtype: npt.DTypeLike | None = None, name: str = "constant"
) -> Tensor:
    """A copy of an array, built into the kernel. What depends on constants alone runs at build.

    Args:
        value: An array, a DLPack tensor on the CPU, or numbers in lists.
        dtype: A dtype to convert it to.
        name: Its name in messages and printed code.

    Returns:
        A tensor.

    Raises:
        DeclarationError: It cannot be read as an array of a supported dtype.

    Examples:
        >>> taps = te.constant([1, 2, 1], "float32")
        >>> te.evaluate(te.compute((3,), lambda i: taps[i] / 4)).tolist()
        [0.25, 0.5, 0.25]
    """
    wanted = None if dtype is None else dtypes.to_numpy(dtypes.canonical(dtype))
    try:
        if is_foreign_tensor(value):
            array = from_dlpack(value)
        else:
            array = np.asarray(value, None if hasattr(value, "dtype") else wanted)
    except (BufferError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        raise DeclarationError(f"cannot make an array of the value of '{name}': {error}") from None
    native = dtypes.to_numpy(dtypes.canonical(array.dtype))
    array = np.array(cast(array, native if wanted is None else wanted), order="C", copy=None)
    array.flags.writeable = False
    checked_shape(array.shape, name)
    tensor = ConstantOp(str(name), array).output(0)
    tensor._is_float64_by_default = dtype is None and isinstance(value, float | list | tuple)
    return tensor


def reduce_axis(dom: Sequence[ExprLike], name: str = "rv") -> Axis:
    """An axis to reduce over.

    Args:
        dom: `(start, stop)`, without `stop` itself. They may depend on symbolic sizes, on the
            other axes of the formula in which this one is declared, and on data. Bounds from data
            must lie within each dimension that has the axis as its index.
        name: Its name in messages and printed code.

    Returns:
        An axis, for the `axis=` of `te.sum` and the like.

    Raises:
        DeclarationError: The bounds are not two such numbers, or it stops before it starts.

    Examples:
        >>> k = te.reduce_axis((1, 5), name="k")
        >>> te.evaluate(te.compute((), lambda: te.sum(k, axis=k))).item()
        10
        >>> def prefix_sum(i):
        ...     k = te.reduce_axis((0, i + 1))
        ...     return te.sum(k, axis=k)
        >>> te.evaluate(te.compute((4,), prefix_sum)).tolist()
        [0, 1, 3, 6]
    """
    if not isinstance(dom, list | tuple) or len(dom) != 2:
        raise DeclarationError(f"reduce axis '{name}' needs (start, stop), got {dom!r}")
    if any(isinstance(x, Expr) and x.reads_data for x in dom):
        return _ragged_axis(str(name), *map(as_expr, dom))
    start, stop = (_bound(x, name) for x in dom)
    if (stop - start).high < 0:
        raise DeclarationError(f"reduce axis '{name}' stops at {stop}, before its start {start}")
    first, end = _least(start), -_least(-stop)
    axis = Axis(str(name), first, maximum(end - first, ZERO), is_reduction=True)
    limits = [(start, axis >= dom[0]), (stop, axis < dom[1])]
    axis._limits = [test for bound, test in limits if bound.loop_variables]
    return axis


def _ragged_axis(name: str, start: Expr, stop: Expr) -> Axis:
    for bound in start, stop:
        if bound.dtype not in dtypes.INTEGERS or any(isinstance(x, Reduce) for x in nodes([bound])):
            raise DeclarationError(
                f"a bound of reduce axis '{name}' must be an integer with no reduction in it, got "
                f"`{bound}`"
            )
    start, stop = converted(start, dtypes.INDEX), converted(stop, dtypes.INDEX)
    return RaggedAxis(name, _least(as_index(start)), -_least(-as_index(stop)), start, stop)


def _bound(value: ExprLike, name: str) -> Index:
    index = exact_index(value) if isinstance(value, Expr) else None
    return index or as_extent(value, f"a bound of reduce axis '{name}'")


def _least(index: Index) -> Index:
    """A lower bound that depends on no axis."""
    moving, rest = index.partition(lambda atom, _: bool(atom.index.loop_variables))
    for atom, k in moving.terms.items():
        if isinstance(atom, Min | Max):  # whose operands have tighter bounds than it has
            ends = [_least(operand * k) for operand in atom.operands]
            rest += maximum(*ends) if isinstance(atom, Max) == (k > 0) else minimum(*ends)
        else:
            end = lowest(atom.index * k, atom.index.loop_variables)
            if end is None:
                raise DeclarationError(f"the range of the bound {index} cannot be worked out")
            rest += end
    return rest


def compute(
    shape: Shape,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose element at each index is given by a formula.

    Args:
        shape: Its extents: ints, or arithmetic on symbolic sizes.
        fcompute: A function that is called once, with an axis for each dimension, and returns an
            expression or several. The axes are named after its parameters.
        name: Its name in messages and printed code.
        tag: A note for your own scheduling code. It is kept on the operation, and has no effect.
        attrs: More such notes, by name.
        varargs_names: Names for the axes that `fcompute` takes as `*args`.

    Returns:
        A tensor, or a tuple with one for each expression.

    Raises:
        DeclarationError: A read is certainly out of bounds, the formula holds more than one
            reduction, or it uses an axis that is not its own.

    Warns:
        DtypeWarning: Integers wrap before they are widened, or the result is float64 by accident.

    Examples:
        >>> A = te.placeholder((2, 2), "int32")
        >>> T = te.compute((2, 2), lambda i, j: A[j, i])
        >>> te.evaluate(T, {A: [[1, 2], [3, 4]]}).tolist()
        [[1, 3], [2, 4]]
    """
    extents = checked_shape(shape, name)
    axes = spatial_axes(axis_names(fcompute, len(extents), name, varargs_names), extents)
    result = formula_of(fcompute, axes)
    body = [as_expr(x) for x in (result if isinstance(result, list | tuple) else [result])]
    op = checked_compute(str(name), axes, body)
    warn_of_traps(op.outputs, body)
    return finished(op, tag, attrs)


def formula_of(fcompute: Callable[..., Any], axes: Sequence[Axis]) -> Any:
    """In `taps[k]`, NumPy hides why `k` is no index. That is raised in place of its error."""
    REFUSED_INDEX.set(None)
    try:
        return fcompute(*axes)
    except IndexError as error:
        if complaint := REFUSED_INDEX.get():
            raise DeclarationError(complaint) from error
        raise


def checked_compute(name: str, axes: Sequence[Axis], body: Sequence[Expr]) -> ComputeOp:
    """An operation whose variables are all in scope and whose reads are proved or guarded."""
    if not body:
        raise DeclarationError(f"the formula of '{name}' returns nothing")
    reductions = [node for node in nodes(body) if isinstance(node, Reduce)]
    if len(reductions) > 1:
        raise DeclarationError(
            f"'{name}' holds {len(reductions)} reductions, and a compute can hold only one; "
            "give each its own te.compute (te.min(x, r) reduces over r; te.min(r, x) does not)"
        )
    outside = postorder(body, lambda node: () if isinstance(node, Reduce) else node.operands)
    _check_scope(name, outside, axes)
    for reduction in reductions:
        _check_scope(name, nodes(reduction.operands), [*axes, *reduction.axes])
    body = with_proved_reads(name, axes, with_ragged_axes(name, body))
    return ComputeOp(name, axes, merged(body))


def checked_shape(shape: Shape, name: str) -> list[Index]:
    listed = list(shape) if isinstance(shape, Sequence | np.ndarray) else [shape]
    extents = [as_extent(extent, f"each extent of '{name}'") for extent in listed]
    if any(extent.high < 0 for extent in extents):
        raise DeclarationError(f"the shape of '{name}' has a negative extent: {tuple(extents)}")
    if len(extents) > MAX_RANK:
        raise DeclarationError(f"'{name}' has {len(extents)} dimensions; the limit is {MAX_RANK}")
    if math.prod(max(extent.low, 1) for extent in extents) > MAX_ELEMENTS:
        raise DeclarationError(f"'{name}' has shape {tuple(extents)}; the limit is 2**56 elements")
    return extents


def _check_scope(name: str, parts: Sequence[Expr], axes: Sequence[Axis]) -> None:
    in_scope = set(axes)
    for part in parts:
        if isinstance(part, Axis | ReducerOperand) and part not in in_scope:
            if isinstance(part, Axis) and part.is_reduction:
                raise DeclarationError(
                    f"'{name}' uses reduce axis '{part.name}' outside a reduction over it; "
                    f"write te.sum(..., axis={part.name})"
                )
            raise DeclarationError(f"'{name}' uses '{part.name}', which belongs to another formula")


def axis_names(
    fcompute: Callable[..., Any], rank: int, name: str, varargs_names: Sequence[str] | None
) -> list[str]:
    try:
        signature = inspect.signature(fcompute)
        signature.bind(*range(rank))
    except TypeError as error:
        raise DeclarationError(
            f"'{name}' has {rank} dimensions, so its formula must be a function of {rank} "
            f"indices: {error}"
        ) from None
    parameters = signature.parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named += varargs_names or []
    return [named[n] if n < len(named) else f"i{n}" for n in range(rank)]


@contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """A context, or a decorator, that tags each compute, scan and extern declared inside it.

    Args:
        tag: The `tag` for those that have none of their own. Of nested scopes the innermost counts.

    Examples:
        >>> with te.tag_scope("elemwise"):
        ...     B = te.compute((4,), lambda i: i + 1)
        >>> B.op.tag
        'elemwise'
    """
    token = _TAG.set(tag)
    try:
        yield
    finally:
        _TAG.reset(token)


def finished(op: Operation, tag: str, attrs: Mapping[str, Any] | None) -> Any:
    """What a declaration returns: the operation's output, or a tuple of several."""
    op.tag, op.attrs = tag or _TAG.get(), attrs or {}
    return op.outputs if len(op.outputs) > 1 else op.output(0)
