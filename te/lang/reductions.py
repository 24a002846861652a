"""Reductions: a reducer merges two values into one, and `Reduce` applies it along axes.

A reducer is a commutative monoid, written as two formulas: how to merge, and the identity. That
is what lets a schedule take the terms in any order and any grouping.
"""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy.typing as npt

from te.errors import DeclarationError
from te.lang import dtypes, expr
from te.lang.expr import (
    TRUE,
    Axis,
    Call,
    Const,
    Expr,
    ExprLike,
    Op,
    as_expr,
    call,
    converted,
    select,
)
from te.lang.notation import Namer, Snippet, tuple_source

Axes = Axis | Sequence[Axis]


class ReducerOperand(expr.Symbol):
    """An argument of a reducer's combining function."""

    reads_data = True


@dataclass(frozen=True, eq=False)
class Reducer:
    """An associative, commutative way to merge two tuples, `left` and `right`, into one."""

    name: str
    left: tuple[ReducerOperand, ...]
    right: tuple[ReducerOperand, ...]
    combined: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    op: Op | None = None  # set if it is the built-in addition, max or min

    @cached_property
    def plain(self) -> Reducer | None:
        """The built-in reducer that means the same, if there is one."""
        ours, identity = self.combined[0], self.identity[0]
        is_direct = len(self.left) == 1 and {*ours.operands} == {*self.left, *self.right}
        if not (is_direct and isinstance(ours, Call) and isinstance(identity, Const)):
            return None
        for op in (Op.ADD, Op.MAX, Op.MIN):
            other = plain_reducer(op, ours.dtype)
            match other.combined, other.identity:
                case [Call(op=ours.op)], [Const(value=identity.value)]:
                    return other
        return None

    @cached_property
    def follows_first(self) -> bool:
        """Whether it takes the whole tuple whose first member is the greater."""

        def is_so(result: Expr, x: Expr, y: Expr) -> bool:
            match result:
                case Call(op=Op.SELECT, operands=[Call(op=Op.LT, operands=[a, b]), new, old]):
                    return a is self.left[0] and b is self.right[0] and new is y and old is x
            return False

        return all(map(is_so, self.combined, self.left, self.right))

    @cached_property
    def adds_floats(self) -> bool:
        """Whether its rounding errors pile up with the number of terms."""
        return any(_is_float_addition(node) for node in expr.nodes(self.combined))

    @cached_property
    def sums(self) -> tuple[int, ...]:
        """The positions of the results that are just sums of floats."""
        parts = enumerate(zip(self.combined, self.left, self.right, strict=True))
        return tuple(
            n for n, (z, x, y) in parts if _is_float_addition(z) and {*z.operands} == {x, y}
        )


def _is_float_addition(node: Expr) -> bool:
    return isinstance(node, Call) and node.op is Op.ADD and node.dtype in dtypes.FLOATS


class Reduce(Expr):
    """`sources` merged over the points of `axes` where `where` holds: the first of the results."""

    reads_data = True

    def __init__(
        self, reducer: Reducer, sources: Sequence[Expr], axes: Sequence[Axis], where: Expr
    ) -> None:
        super().__init__(sources[0].dtype, [*sources, where])
        self.reducer = reducer
        self.sources = tuple(sources)
        self.axes = tuple(axes)
        self.where = where
        self.needs_guard = False

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Reduce(self.reducer, operands[:-1], self.axes, operands[-1])

    def source(self, operands: list[Snippet], name: Namer) -> Snippet:
        reducer, (*terms, where) = self.reducer, (operand.text for operand in operands)
        function = f"te.{reducer.name}" if reducer.op else name(reducer, reducer.name)
        axes = [name(axis, axis.name) for axis in self.axes]
        options = f"axis={axes[0] if len(axes) == 1 else tuple_source(axes)}"
        options += "" if self.where is TRUE else f", where={where}"
        if len(terms) == 1:
            return Snippet(f"{function}({terms[0]}, {options})")
        return Snippet(f"{function}({tuple_source(terms)}, {options})[0]")

    def results(self) -> list[Expr]:
        return [self, *(Pick(self, n) for n in range(1, len(self.sources)))]


class Pick(Expr):
    """A later result of a reduction over tuples."""

    def __init__(self, reduction: Reduce, position: int) -> None:
        super().__init__(reduction.sources[position].dtype, [reduction])
        self.position = position

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        [reduction] = operands
        assert isinstance(reduction, Reduce)
        return Pick(reduction, self.position)

    def source(self, operands: list[Snippet], name: Namer) -> Snippet:
        return Snippet(f"{operands[0].text.removesuffix('[0]')}[{self.position}]")


def sum(
    expr: ExprLike,
    axis: Axes,
    where: ExprLike | None = None,
    *,
    dtype: npt.DTypeLike | None = None,
    init: ExprLike | None = None,
) -> Expr:
    """The sum of an expression over reduce axes.

    The terms may be added in any order. 16-bit floats accumulate in float32 and are rounded once.

    Args:
        expr: The terms.
        axis: An axis from `te.reduce_axis`, or a list of them.
        where: A condition, to keep only some terms. It guards their reads too.
        dtype: What to convert the terms to first. By default they keep their dtype, except that
            bools are counted in int64.
        init: One more term.

    Returns:
        An expression, which is 0 if there are no terms. A compute may hold one reduction.

    Raises:
        DeclarationError: An axis is not a reduce axis, or is given twice.

    Examples:
        >>> X, k = te.constant([1, 2, 3]), te.reduce_axis((0, 3))
        >>> te.evaluate(te.compute((3,), lambda i: te.sum(X[k], axis=k, where=k <= i))).tolist()
        [1, 3, 6]
    """
    terms = as_expr(expr)
    if dtype is not None or terms.dtype == "bool":
        terms = terms.astype("int64" if dtype is None else dtype)
    wide = converted(terms, dtypes.accumulator(terms.dtype))
    reduction = checked_reduce(plain_reducer(Op.ADD, wide.dtype), [wide], axis, where)
    [total] = _starting_from(init, reduction)
    return converted(total, terms.dtype) if dtype is None else total.astype(dtype)


def max(
    expr: ExprLike,
    axis: Axes | ExprLike,
    *more: ExprLike | None,
    where: ExprLike | None = None,
    init: ExprLike | None = None,
) -> Expr:
    """The largest value over reduce axes, or the largest of several values. NaN always wins.

    Args:
        expr: The terms, or the first value.
        axis: A reduce axis or a list of them, or else the second value. To compare with a reduce
            axis instead of reducing over it, put it first.
        *more: Further values. In a reduction, one more argument is `where`.
        where: A condition, to keep only some terms of a reduction.
        init: One more term or value.

    Returns:
        An expression. With no terms it is `te.min_value` of their dtype.

    Raises:
        DeclarationError: The axes are not distinct reduce axes, or `where` has no reduction.

    Examples:
        >>> X, k = te.constant([-1, 5, 2]), te.reduce_axis((0, 3))
        >>> te.evaluate(te.compute((), lambda: te.max(X[k], axis=k))).item()
        5
        >>> te.evaluate(te.compute((3,), lambda i: te.max(X[i], 0))).tolist()
        [0, 5, 2]
    """
    return _extremum(Op.MAX, expr, axis, more, where, init)


def min(
    expr: ExprLike,
    axis: Axes | ExprLike,
    *more: ExprLike | None,
    where: ExprLike | None = None,
    init: ExprLike | None = None,
) -> Expr:
    """The least value over reduce axes, or the least of several values. NaN always wins.

    Args:
        expr: The terms, or the first value.
        axis: A reduce axis or a list of them, or else the second value. To compare with a reduce
            axis instead of reducing over it, put it first.
        *more: Further values. In a reduction, one more argument is `where`.
        where: A condition, to keep only some terms of a reduction.
        init: One more term or value.

    Returns:
        An expression. With no terms it is `te.max_value` of their dtype.

    Raises:
        DeclarationError: The axes are not distinct reduce axes, or `where` has no reduction.

    Examples:
        >>> X, k = te.constant([-1, 5, 2]), te.reduce_axis((0, 3))
        >>> te.evaluate(te.compute((), lambda: te.min(X[k], axis=k))).item()
        -1
        >>> te.evaluate(te.compute((3,), lambda i: te.min(X[i], 3))).tolist()
        [-1, 3, 2]
    """
    return _extremum(Op.MIN, expr, axis, more, where, init)


def _extremum(
    op: Op,
    value: ExprLike,
    other: Axes | ExprLike,
    more: Sequence[ExprLike | None],
    where: ExprLike | None,
    init: ExprLike | None,
) -> Expr:
    """In a reduction, a third argument is `where`."""
    rest = [x for x in more if x is not None]
    if isinstance(other, Sequence) or (isinstance(other, Axis) and other.is_reduction):
        if len(rest) + (where is not None) > 1:
            raise DeclarationError(f"a reduction over `{other}` takes one condition, as where=")
        terms = as_expr(value)
        condition = rest[0] if rest else where
        reduction = checked_reduce(plain_reducer(op, terms.dtype), [terms], other, condition)
        return _starting_from(init, reduction)[0]
    if where is not None:
        raise DeclarationError(f"`{other}` is not a reduce axis, so where= has nothing to filter")
    # Python numbers go last, so that each meets a dtype to take.
    rest += [] if init is None else [init]
    values = [value, other, *rest]
    first, second, *others = sorted(values, key=expr.is_python_number) if rest else values
    return functools.reduce(functools.partial(call, op), others, call(op, first, second))


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Callable[..., Any]:
    """A reduction of your own, over values or over tuples of them.

    Args:
        fcombine: Merges two values, or two tuples, and uses nothing but its arguments. It must be
            associative and commutative, which is not checked. If it leaves a tie to the order of
            its operands, as an argmax by `>=` does, lanes and threads keep to the declared order.
        fidentity: Given the dtypes, returns the value or the tuple that merging leaves no trace of.
        name: Its name in messages and printed code.

    Returns:
        A function `(expr, axis, where=None, init=None)`, to call like `te.sum`. Given a tuple of
        expressions, it returns a tuple.

    Raises:
        DeclarationError: When that function is called, if `fcombine` or `fidentity` gives the wrong
            dtypes or number of values, or uses more than its arguments.

    Examples:
        >>> product = te.comm_reducer(lambda x, y: x * y, lambda dtype: 1)
        >>> k = te.reduce_axis((1, 6))
        >>> te.evaluate(te.compute((), lambda: product(k, axis=k))).item()
        120
    """

    def reduce(expr: Any, axis: Axes, where: ExprLike | None = None, init: Any = None) -> Any:
        several = isinstance(expr, list | tuple)
        sources = [as_expr(source) for source in (expr if several else [expr])]
        left = tuple(ReducerOperand(f"x{n}", x.dtype) for n, x in enumerate(sources))
        right = tuple(ReducerOperand(f"y{n}", x.dtype) for n, x in enumerate(sources))
        combined = fcombine(left, right) if several else fcombine(left[0], right[0])
        identity = fidentity(*(source.dtype for source in sources))
        reducer = checked_reducer(str(name), left, right, combined, identity)
        results = _starting_from(init, checked_reduce(reducer, sources, axis, where))
        return tuple(results) if several else results[0]

    return reduce


def _starting_from(init: Any, reduction: Reduce) -> list[Expr]:
    """The results of a reduction, merged with `init` in their own dtypes if there is one."""
    reducer, results = reduction.reducer, reduction.results()
    if init is None:
        return results
    given = init if isinstance(init, list | tuple) else [init]
    if len(given) != len(results):
        raise DeclarationError(
            f"init of {reducer.name} has {len(given)} values for {len(results)} reduced"
        )
    firsts = [
        Const(x, y.dtype) if expr.is_python_number(x) else converted(as_expr(x), y.dtype)
        for x, y in zip(given, results, strict=True)
    ]
    parameters: Sequence[Expr] = reducer.left + reducer.right
    values = dict(zip(parameters, firsts + results, strict=True))
    return expr.rewrite(reducer.combined, lambda node, _: values.get(node))


def checked_reducer(
    name: str,
    left: tuple[ReducerOperand, ...],
    right: tuple[ReducerOperand, ...],
    combined: Any,
    identity: Any,
) -> Reducer:
    def checked(role: str, values: Any, allowed: Sequence[ReducerOperand]) -> tuple[Expr, ...]:
        values = values if isinstance(values, list | tuple) else [values]
        if len(values) != len(left):
            raise DeclarationError(
                f"{role} of reducer '{name}' gives {len(values)} values for {len(left)} reduced"
            )
        results = tuple(
            Const(value, x.dtype) if isinstance(value, int | float) else as_expr(value)
            for value, x in zip(values, left, strict=True)
        )
        for result, x in zip(results, left, strict=True):
            if result.dtype != x.dtype:
                raise DeclarationError(
                    f"{role} of reducer '{name}' gives {result.dtype} for a {x.dtype} value"
                )
        for node in expr.nodes(results):
            if not isinstance(node, Const | Call) and node not in set(allowed):
                raise DeclarationError(
                    f"{role} of reducer '{name}' may use only its arguments, but uses `{node}`"
                )
        return results

    if not left:
        raise DeclarationError(f"reducer '{name}' was given nothing to reduce")
    merged = checked("fcombine", combined, left + right)
    return Reducer(name, left, right, merged, checked("fidentity", identity, ()))


@functools.cache
def plain_reducer(op: Op, dtype: str) -> Reducer:
    """Addition, max or min."""
    least, greatest = dtypes.extremes(dtype)
    name, identity = {Op.ADD: ("sum", 0), Op.MAX: ("max", least), Op.MIN: ("min", greatest)}[op]
    x, y = ReducerOperand("x", dtype), ReducerOperand("y", dtype)
    return Reducer(name, (x,), (y,), (call(op, x, y),), (Const(identity, dtype),), op)


def checked_reduce(
    reducer: Reducer, sources: Sequence[Expr], axis: Axes, where: ExprLike | None
) -> Reduce:
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    if [source.dtype for source in sources] != [x.dtype for x in reducer.left]:
        raise DeclarationError(f"{reducer.name} was given values of the wrong dtypes")
    for candidate in axes:
        if not (isinstance(candidate, Axis) and candidate.is_reduction):
            raise DeclarationError(
                f"{reducer.name} needs axes made by te.reduce_axis, got `{candidate}`"
            )
    if builtins.any(a is b for n, a in enumerate(axes) for b in axes[:n]):
        raise DeclarationError(f"{reducer.name} was given the same axis twice: {axes}")
    tests = [test for x in axes for test in x._limits]
    if where is not None:
        own = as_expr(where).astype("bool")
        if tests and own.reads_data:  # which must not be read beyond the bounds of the axes
            own = select(functools.reduce(operator.and_, tests), own, False)
        tests.append(own)
    return Reduce(reducer, sources, axes, functools.reduce(operator.and_, tests) if tests else TRUE)
