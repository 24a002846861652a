"""The expression language: immutable, typed nodes that Python's operators build.

    expr := Const | Size | Axis | Call(op, expr, ...)
          | Read(tensor, expr, ...)                                     in `tensor`
          | Reduce(reducer, expr, ..., axes, where) | Pick(Reduce, n)   in `reductions`
          | ReducerOperand                                              inside a reducer

Types promote as in NumPy 2, and each promotion is an explicit cast in the tree. With `X` of int8
and `Y` of float32, `X[i] * Y[i]` is `Call(MUL, Call(CAST, Read(X, i)), Read(Y, i))`.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, reduce
from typing import Any, NamedTuple, NoReturn

import numpy as np
import numpy.typing as npt

from te.arith import Atom, Compound, Div, Index, Max, Min, Mod, Product, Var
from te.errors import DeclarationError
from te.lang import dtypes
from te.lang.notation import SUM, Namer, Snippet, format_call, format_graph, format_number
from te.lang.opcodes import COMPARISONS, IN_PLACE_OF, PYTHON_OPERATORS
from te.lang.opcodes import Op as Op
from te.walk import postorder

_PROMOTES_LIKE = {Op.ERF: "exp", Op.SIGMOID: "exp", Op.POPCOUNT: "invert"}
# The last complaint of `Expr.__index__`. NumPy drops it, and raises a vaguer error of its own.
REFUSED_INDEX: ContextVar[str | None] = ContextVar("refused_index", default=None)


def _not_for_numpy(function: str, value: Expr) -> DeclarationError:
    remedy = IN_PLACE_OF.get(function, "Python's operators and te's functions")
    return DeclarationError(
        f"np.{function} cannot take `{value}`: it has no value until the kernel runs. Use {remedy}."
    )


def _operator(op: Op, swapped: bool = False) -> Callable[[Expr, ExprLike], Expr]:
    return lambda self, other: call(op, other, self) if swapped else call(op, self, other)


class Expr:
    """A scalar formula, such as `A[i] + 1`.

    Reading a tensor gives one, and Python's operators and `te`'s functions build on it, each with
    NumPy's meaning. It has no value until a kernel runs, so `if`, `and` and NumPy's functions
    refuse it. `==` builds a comparison, so expressions hash by identity.

    Attributes:
        dtype: The name of its type, such as `"float32"`.

    Examples:
        >>> A = te.placeholder((4,), "int32", name="A")
        >>> A[0] * 2 + 1
        A[0] * 2 + 1
        >>> (A[0] / 2).dtype
        'float64'
    """

    __hash__ = object.__hash__
    # Whether the author named its dtype. That changes no meaning, but `traps` then trusts it.
    has_named_dtype = False
    # Whether its value depends on more than axes and sizes.
    reads_data = False

    def __init__(self, dtype: str, operands: Sequence[Expr] = ()) -> None:
        self.dtype = dtype
        self.operands = tuple(operands)
        # Whether it holds a read that is only safe under the conditions around it.
        self.needs_guard = False
        for operand in operands:
            self.reads_data |= operand.reads_data
            self.needs_guard |= operand.needs_guard
        self._index: Index | None = None  # `indexing` keeps the canonical form here

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        """The same node over other operands, of the same types."""
        return self

    def source(self, operands: list[Snippet], name: Namer) -> Snippet:
        """Python that builds this node, given the same for its operands."""
        raise NotImplementedError

    def astype(self, dtype: npt.DTypeLike) -> Expr:
        """The value converted to another dtype, as in NumPy.

        Args:
            dtype: The new dtype.

        Returns:
            An expression of that dtype. A float becomes an integer by rounding towards 0; one
            beyond the integer's range saturates, and NaN becomes 0.

        Raises:
            DeclarationError: The dtype is not supported.

        Examples:
            >>> te.evaluate(te.compute((), lambda: te.const(300.5).astype("int8"))).item()
            127
        """
        result = converted(self, dtypes.canonical(dtype))
        result.has_named_dtype = True
        return result

    def view(self, dtype: npt.DTypeLike) -> Expr:
        """The same bits as another dtype.

        Args:
            dtype: A dtype of the same size.

        Returns:
            An expression of that dtype. The bits of a NaN may be any NaN's.

        Raises:
            DeclarationError: The sizes differ, or either dtype is bool.

        Examples:
            >>> te.evaluate(te.compute((), lambda: te.const(-1, "int8").view("uint8"))).item()
            255
        """
        name = dtypes.canonical(dtype)
        if dtypes.size_of(name) != dtypes.size_of(self.dtype) or "bool" in (name, self.dtype):
            raise DeclarationError(
                f"cannot view {self.dtype} `{self}` as {name}: both must be numbers of one size. "
                "To convert its value, use .astype"
            )
        keeps_bits = name == self.dtype or {name, self.dtype}.issubset(dtypes.INTEGERS)
        return self.astype(name) if keeps_bits else Call(Op.VIEW, name, [self])

    def equal(self, other: ExprLike) -> Expr:
        """The comparison `self == other`, under TVM's name.

        Args:
            other: An expression or a number.

        Returns:
            An expression of dtype bool.

        Examples:
            >>> te.var("n").equal(4)
            n == 4
        """
        return call(Op.EQ, self, other)

    def same_as(self, other: object) -> bool:
        """Whether two expressions are one node, which `==` does not tell.

        Args:
            other: Anything. An axis's `var` counts as the axis.

        Returns:
            A Python bool.

        Examples:
            >>> n = te.var("n")
            >>> n.same_as(n), n.same_as(te.var("n"))
            (True, False)
        """
        return self is (other.axis if isinstance(other, AxisVar) else other)

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, swapped=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, swapped=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, swapped=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, swapped=True)
    __floordiv__, __rfloordiv__ = _operator(Op.FLOORDIV), _operator(Op.FLOORDIV, swapped=True)
    __mod__, __rmod__ = _operator(Op.MOD), _operator(Op.MOD, swapped=True)
    __and__, __rand__ = _operator(Op.AND), _operator(Op.AND, swapped=True)
    __or__, __ror__ = _operator(Op.OR), _operator(Op.OR, swapped=True)
    __xor__, __rxor__ = _operator(Op.XOR), _operator(Op.XOR, swapped=True)
    __lshift__, __rlshift__ = _operator(Op.SHL), _operator(Op.SHL, swapped=True)
    __rshift__, __rrshift__ = _operator(Op.SHR), _operator(Op.SHR, swapped=True)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, swapped=True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, swapped=True)

    def __eq__(self, other: ExprLike) -> Expr:  # type: ignore[override]
        return call(Op.EQ, self, other)

    def __ne__(self, other: ExprLike) -> Expr:  # type: ignore[override]
        return call(Op.NE, self, other)

    def __pow__(self, other: ExprLike) -> Expr:
        return power(self, other)

    def __rpow__(self, other: ExprLike) -> Expr:
        return power(other, self)

    def __neg__(self) -> Expr:
        return call(Op.NEG, self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return call(Op.ABS, self)

    def __invert__(self) -> Expr:
        return call(Op.NOT, self)

    def __bool__(self) -> bool:
        match self:
            case Call(op=Op.EQ | Op.NE, operands=(Axis() as first, second)) if first is second:
                return self.op is Op.EQ
        raise DeclarationError(
            f"Python cannot decide `{self}`: it has no value until the kernel runs. Write "
            "te.if_then_else(c, a, b) for `if`, te.all and te.any for `and`, `or` and "
            "`a < b < c`, ~c for `not`, and te.max and te.min for max and min."
        )

    def __index__(self, *_: object) -> NoReturn:
        complaint = (
            f"Python cannot use `{self}` as a number: it has no value until the kernel runs. Use "
            "te's maths functions and .astype, and wrap an array in te.constant to index it."
        )
        REFUSED_INDEX.set(complaint)
        raise DeclarationError(complaint)

    __round__ = __trunc__ = __index__

    def __array_ufunc__(
        self, function: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Expr:
        """NumPy comes here for `np.exp(expr)`, and for `np.float32(2) * expr` too."""
        name = function.__name__
        if name not in PYTHON_OPERATORS or method != "__call__" or options:
            raise _not_for_numpy(name, self)
        operands = (x if is_python_number(x) else as_expr(x) for x in inputs)
        result: Expr = PYTHON_OPERATORS[name](*operands)
        return result

    def __array_function__(self, function: Any, _types: Any, args: Any, options: Any) -> Any:
        if function.__name__ in IN_PLACE_OF:
            raise _not_for_numpy(function.__name__, self)
        return function.__wrapped__(*args, **options)  # as if there were no such method

    def __repr__(self) -> str:
        """The formula, for a message. Any long part is left out."""
        [snippet] = format_graph(
            [self],
            lambda node: node.operands,
            lambda node, operands: node.source(operands, lambda _, name: name),
            lambda _: Snippet("..."),
        )
        return snippet.text


ExprLike = Expr | float | np.generic


class Const(Expr):
    """A literal. `value` is a Python number that `dtype` holds exactly."""

    def __init__(self, value: Any, dtype: str) -> None:
        super().__init__(dtype)
        self.value: float = value
        if type(value) is int and dtype == dtypes.INDEX and abs(value) < 2**63:  # as most are
            return
        try:
            with np.errstate(over="ignore"):
                self.value = dtypes.to_numpy(dtype).type(value).item()
        except (OverflowError, ValueError):
            raise DeclarationError(
                f"{value} does not fit {dtype}; widen the other operand with .astype"
            ) from None

    @property
    def literal(self) -> Snippet:
        """The bare number, for where its dtype goes without saying."""
        return format_number(self.value, self.dtype)

    def source(self, operands: list[Snippet], name: Namer) -> Snippet:
        return Snippet(f'te.const({self.literal.text}, "{self.dtype}")')


class Symbol(Expr):
    """A node with a name. Its operands, if it has any, are subscripts."""

    def __init__(self, name: str, dtype: str, subscripts: Sequence[Expr] = ()) -> None:
        super().__init__(dtype, subscripts)
        self.name = name

    def source(self, operands: list[Snippet], name: Namer) -> Snippet:
        return Snippet(name(self, self.name))


class Size(Symbol):
    """An extent that is bound when the kernel is called."""

    def __init__(self, name: str) -> None:
        super().__init__(name, dtypes.INDEX)
        self.var = SizeVar(self)

    def source(self, operands: list[Snippet], name: Namer) -> Snippet:
        return Snippet(name(self.var, self.name))


class SizeVar(Var):
    """A `Size` in index arithmetic."""

    def __init__(self, size: Size) -> None:
        super().__init__(size.name)
        self.size = size


class Axis(Symbol):
    """A loop, as an expression for its int64 index.

    `te.compute` makes one for each dimension, `te.reduce_axis` one to reduce over, and a schedule
    makes more as it splits and fuses them.

    Attributes:
        name: Its name in printed code.
        var: What TVM's programs write for the axis in a formula. It means the axis itself.

    Examples:
        >>> te.compute((2, 3), lambda row, column: row + column).op.axis
        (row, column)
    """

    # If a reduce axis has bounds that depend on other axes, it covers all that they can be, and a
    # reduction over it keeps the terms for which these hold.
    _limits: Sequence[Expr] = ()

    def __init__(self, name: str, start: Index, extent: Index, *, is_reduction: bool) -> None:
        super().__init__(name, dtypes.INDEX)
        self.start = start
        self.extent = extent
        self.is_reduction = is_reduction
        self.var: Var = AxisVar(self)

    @property
    def dom(self) -> Domain:
        """The values that it takes: the first is `dom.min`, and their number `dom.extent`.

        Each is an int, or an expression if it depends on symbolic sizes.

        Examples:
            >>> te.reduce_axis((2, 8)).dom
            Domain(min=2, extent=6)
        """
        ends = (self.start, self.extent)
        return Domain(*(from_index(x) if x.terms else _Number(x.constant) for x in ends))


class Domain(NamedTuple):
    """The values of an axis, under TVM's names."""

    min: Any
    extent: Any


class _Number(int):
    """An int that TVM's programs may ask for its `value`."""

    value = property(int)


class AxisVar(Var):
    """An `Axis` in index arithmetic. In a formula it stands for the axis, as TVM's `k.var` does."""

    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy's scalars then leave `np.float32(2) * k.var` to its operators

    def __init__(self, axis: Axis) -> None:
        super().__init__(axis.name, axis.start, axis.start + axis.extent - 1)
        self.axis = axis

    def __eq__(self, other: Any) -> Any:
        # Otherwise `k.var == 0` would quietly be False.
        return self.axis == other if isinstance(other, Expr | numbers.Real) else self is other

    def __ne__(self, other: Any) -> Any:
        return self.axis != other if isinstance(other, Expr | numbers.Real) else self is not other


def _on_the_axis(method: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.axis, method)(*others)


for _method in ("astype", "equal", "same_as", "__neg__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(AxisVar, _method, _on_the_axis(_method))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(AxisVar, _method, _on_the_axis(_method))


class Call(Expr):
    """An elementwise operation. An addition that `fuses` may leave a product unrounded."""

    fuses = False

    def __init__(self, op: Op, dtype: str, operands: Sequence[Expr], fuses: bool = False) -> None:
        super().__init__(dtype, operands)
        self.op = op
        self.fuses = fuses

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        copy = Call(self.op, self.dtype, operands, self.fuses)
        copy.has_named_dtype = self.has_named_dtype
        return copy

    def source(self, operands: list[Snippet], name: Namer) -> Snippet:
        match self.op, self.operands[-2:]:
            case (Op.EQ | Op.NE, [Const(), _]) | (_, [Const(), Const()]):
                pass  # Python would mirror `1 == x`, and two bare numbers would lose their dtype.
            case _, [Const() as number, _]:
                operands[-2] = number.literal
            case _, [_, Const() as number]:
                operands[-1] = number.literal
        match self.op, self.operands:
            case Op.MAX | Op.MIN, [_, Axis(is_reduction=True)]:  # bare, it would mean a reduction
                operands[1] = Snippet(f"{operands[1].text} + 0", SUM)
        snippet = format_call(self.op, self.dtype, operands, "te.")
        return Snippet(f"te.with_fma({snippet.text})") if self.fuses else snippet


TRUE = Const(True, "bool")
_operands_of = operator.attrgetter("operands")


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Every node once, operands first."""
    return postorder(roots, _operands_of)


def rewrite(
    roots: Sequence[Expr], replace: Callable[[Expr, list[Expr]], Expr | None]
) -> list[Expr]:
    """Rebuild from the leaves up. `replace` sees a node with its new operands; None keeps it."""
    new: dict[Expr, Expr] = {}
    for node in nodes(roots):
        operands = [new[operand] for operand in node.operands]
        replacement = replace(node, operands)
        new[node] = over(node, operands) if replacement is None else replacement
    return [new[root] for root in roots]


def over(node: Expr, operands: Sequence[Expr]) -> Expr:
    """A node with these operands: itself, if they are its own."""
    same = all(map(operator.is_, operands, node.operands))
    return node if same else node.with_operands(operands)


def as_expr(value: Any) -> Expr:
    """An expression for a number, in the dtype that NumPy would give it."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, AxisVar):
        return value.axis
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return Const(value, dtypes.canonical(value.dtype))
    if isinstance(value, int | float):
        if isinstance(value, float):
            return Const(value, "float64")
        return Const(value, "bool" if isinstance(value, bool) else dtypes.INDEX)
    hint = "; give it all its indices" if hasattr(value, "op") else ""
    raise DeclarationError(f"expected an expression or a number, got {value!r}{hint}")


def from_index(index: Index, variables: Mapping[Var, Expr] | None = None) -> Expr:
    """An expression that computes an index. Sizes need no entry in `variables`."""

    def convert(atom: Atom) -> Expr:
        if isinstance(atom, Var):
            return atom.size if isinstance(atom, SizeVar) else (variables or {})[atom]
        assert isinstance(atom, Compound)
        op = {Div: Op.FLOORDIV, Mod: Op.MOD, Min: Op.MIN, Max: Op.MAX, Product: Op.MUL}[type(atom)]
        operands = [from_index(x, variables) for x in atom.operands]
        return reduce(lambda a, b: call(op, a, b), operands)

    terms = [convert(atom) if k == 1 else convert(atom) * k for atom, k in index.terms.items()]
    if index.constant or not terms:
        terms.append(Const(index.constant, dtypes.INDEX))
    return reduce(operator.add, terms)


def converted(value: Expr, dtype: str) -> Expr:
    """`astype`, for a conversion that the author did not write."""
    return value if dtype == value.dtype else Call(Op.CAST, dtype, [value])


def call(op: Op, *operands: ExprLike) -> Expr:
    """Apply an operation, after NumPy's promotion of its operands."""
    if op in COMPARISONS:
        a, b = operands
        operands = _widened(a, b), _widened(b, a)
    cast, result = _promote(op, operands)
    if op in COMPARISONS and cast[0].dtype != cast[1].dtype:
        return _compare_signed_with_unsigned(op, *cast)
    if result not in dtypes.FLOATS and op in (Op.FLOOR, Op.CEIL, Op.TRUNC):
        return cast[0]
    if cast[0].dtype == "bool":
        op = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}.get(op, op)
    return Call(op, result, cast)


def select(condition: ExprLike, if_true: ExprLike, if_false: ExprLike) -> Expr:
    branches, dtype = _promote(Op.MAX, (if_true, if_false))
    return Call(Op.SELECT, dtype, [as_expr(condition).astype("bool"), *branches])


def power(base: ExprLike, exponent: ExprLike) -> Expr:
    (x, y), dtype = _promote(Op.POW, (base, exponent))
    n = y.value if isinstance(y, Const) else -1
    if dtype in dtypes.INTEGERS:
        if n < 0:
            raise DeclarationError(
                f"an integer can only be raised to a literal power of 0 or more, not to `{y}`; "
                "convert the base with .astype('float32')"
            )
    elif n not in ((1, 2, 3, 4) if dtypes.size_of(dtype) > 2 else (1, 2)):
        # Beyond these, repeated rounding would cost more than a few ulp.
        return Call(Op.POW, dtype, [x, y])
    result: Expr = x if n else Const(1, dtype)
    for bit in f"{int(n):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def is_python_number(value: ExprLike) -> bool:
    return not isinstance(value, (Expr, bool, np.generic)) and isinstance(value, numbers.Real)


def _promote(op: Op, operands: Sequence[ExprLike]) -> tuple[list[Expr], str]:
    """The operands cast as a NumPy function would cast them, and the dtype of its result."""
    typed = [None if is_python_number(x) else as_expr(x) for x in operands]
    given = [x.dtype for x in typed if x is not None]
    if not given:
        return _promote(op, [as_expr(operand) for operand in operands])
    meets_float = any(dtype in dtypes.FLOATS for dtype in given)
    kinds: list[str | type] = []
    for operand, expr in zip(operands, typed, strict=True):
        if expr is None:
            kinds.append(int if isinstance(operand, int) else float)
        else:
            # `total / n` keeps its dtype whether the extent `n` is a Python int or symbolic.
            kinds.append(int if meets_float and _is_extent(expr) else expr.dtype)
    *inputs, result = _resolved(op, *kinds)
    cast = [
        Const(operand, dtype) if expr is None else converted(expr, dtype)
        for operand, expr, dtype in zip(operands, typed, inputs, strict=True)
    ]
    return cast, result


@cache
def _resolved(op: Op, *kinds: str | type) -> list[str]:
    """The dtypes of the operands and of the result, given dtypes and the types of bare numbers."""
    function = getattr(np, _PROMOTES_LIKE.get(op, op.value))
    given = [dtypes.to_numpy(kind) if isinstance(kind, str) else kind for kind in kinds]
    try:
        return [dtype.name for dtype in function.resolve_dtypes((*given, None))]
    except TypeError:
        listed = " and ".join(kind if isinstance(kind, str) else kind.__name__ for kind in kinds)
        raise DeclarationError(
            f"{op.value} is not defined for {listed}; convert with .astype"
        ) from None


def _is_extent(expr: Expr) -> bool:
    if expr.dtype != dtypes.INDEX or expr.reads_data:
        return False
    parts = nodes([expr])
    return any(isinstance(part, Size) for part in parts) and all(
        isinstance(part, Size | Const | Call) and part.dtype == dtypes.INDEX for part in parts
    )


def _widened(value: ExprLike, other: ExprLike) -> ExprLike:
    """NumPy compares an integer array exactly with a Python int that does not fit its dtype."""
    if type(value) is int and isinstance(other, Expr) and other.dtype in dtypes.INTEGERS:
        low, high = dtypes.integer_range(other.dtype)
        if not -(2**63) <= value < 2**64:
            return Const(np.inf if value > 0 else -np.inf, "float64")
        if not low <= value <= high:
            return Const(value, "int64" if value < 2**63 else "uint64")
    return value


def _compare_signed_with_unsigned(op: Op, a: Expr, b: Expr) -> Expr:
    """No dtype holds both int64 and uint64, but a negative number is the smaller."""
    signed_first = a.dtype == "int64"
    if_negative = op is Op.NE or (op is not Op.EQ and signed_first)
    as_unsigned = Call(op, "bool", [a.astype("uint64"), b.astype("uint64")])
    return select((a if signed_first else b) < 0, if_negative, as_unsigned)
