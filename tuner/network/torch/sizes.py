"""PyTorch's symbolic integers, which are SymPy's expressions, as Tilewright's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

import te
from te.arith import Index, Var
from te.errors import DeclarationError, UnsupportedError
from te.ops.formulas import ceil_div, larger, simplified, smaller

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
REMEMBERED_SIZES = 1024

_UNKNOWN_SIZE = 64  # a guess at one that depends on data
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": larger,
    "Min": smaller,
    "CeilDiv": ceil_div,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}


def typical(value: Any) -> int:
    """Of an int that may be symbolic. Unlike `int`, it does not tie the graph to that value."""
    return int(optimization_hint(value, fallback=_UNKNOWN_SIZE))


class Formula:
    """An expression, as a function of the values of its `symbols`."""

    def __init__(self, expression: sympy.Expr) -> None:
        self.symbols = sorted(expression.free_symbols, key=str)
        self._expression = expression
        self.at = functools.lru_cache(REMEMBERED_SIZES)(self._at)

    def _at(self, *values: int) -> int:
        numbers = map(sympy.sympify, values)
        return int(self._expression.xreplace(dict(zip(self.symbols, numbers, strict=True))))


class Sizes:
    """The symbols of one graph. It is edited, so that each has a node that gives its value."""

    def __init__(self, graph: fx.Graph) -> None:
        self._sources: dict[sympy.Symbol, fx.Node] = {}
        self._sizes: dict[sympy.Expr, Any] = {}
        self.formulas: dict[Var, Formula] = {}
        self.typical: dict[Var, int] = {}
        for node in list(graph.nodes):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt):
                self._meet_integer(graph, node, value)
            elif isinstance(value, torch.Tensor):
                self._meet_extents(graph, node, value)

    def sources(self, formula: Formula) -> list[fx.Node]:
        return [self._sources[x] for x in formula.symbols]

    def shape(self, extents: Sequence[Any]) -> tuple[Any, ...]:
        """An extent that is not of integer arithmetic, such as `int(1.5 * n)`, is a size itself."""
        return tuple(self._size(x) if (found := self.number(x)) is None else found for x in extents)

    def number(self, value: Any) -> Any:
        """A Python number or an index expression; None if it is neither, or may be negative."""
        if not isinstance(value, SYMBOLIC):
            return value
        if not isinstance(value, torch.SymInt):
            return None
        try:
            return simplified(self._converted(value.node.expr, value.node.shape_env))
        except (UnsupportedError, DeclarationError):  # such as a quotient of two sizes
            return None

    def equate(self, a: Index, b: Index) -> bool:
        """Make two sizes one, if that is how two extents come to be equal. Says whether it has.

        PyTorch does not record all that its operators need, such as a key for each value. The
        engine then refuses inputs in which the two differ, as the operator would have.
        """
        difference, current = a - b, {size.var: size for size in self._sizes.values()}
        pair = [current.get(var) for var in difference.terms]
        is_plain = sorted(difference.terms.values()) == [-1, 1] and not difference.constant
        if not is_plain or any(x is None for x in pair) or difference.at(self.typical):
            return False
        self._sizes = {k: pair[0] if x is pair[1] else x for k, x in self._sizes.items()}
        return True

    def _converted(self, expression: sympy.Expr, environment: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self._sizes:
            return self._sizes[expression]
        if expression.is_Symbol and environment.bound_sympy(expression).lower >= 0:
            return self._size(environment.create_symintnode(expression, hint=None))
        parts = [self._converted(x, environment) for x in expression.args]
        if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
            return functools.reduce(operator.mul, parts[:1] * parts[1])
        if fold := _FOLDS.get(type(expression).__name__):
            return functools.reduce(fold, parts)
        raise UnsupportedError(f"the size {expression}")

    def _size(self, value: torch.SymInt) -> Any:
        expression = value.node.expr
        if not expression.free_symbols <= self._sources.keys():
            raise UnsupportedError(f"the size {expression}, whose value is not passed")
        size = te.var(str(expression) if expression.is_Symbol else f"size{len(self._sizes)}")
        self.formulas[size.var], self.typical[size.var] = Formula(expression), typical(value)
        self._sizes[expression] = size
        return size

    def _meet_integer(self, graph: fx.Graph, node: fx.Node, value: torch.SymInt) -> None:
        """An extent follows from the symbols. Asking its tensor would make that be stored."""
        expression = value.node.expr
        is_known = expression.free_symbols <= self._sources.keys()
        if expression.is_Symbol and not is_known:
            self._sources[expression] = node
        elif is_known and node.op == "call_function" and any(_tensors(node.all_input_nodes)):
            formula = Formula(expression)
            node.target, node.args, node.kwargs = formula.at, tuple(self.sources(formula)), {}

    def _meet_extents(self, graph: fx.Graph, node: fx.Node, value: torch.Tensor) -> None:
        for axis, extent in enumerate(value.shape):
            expression = extent.node.expr if isinstance(extent, torch.SymInt) else sympy.S.One
            if expression.is_Symbol and expression not in self._sources:
                with graph.inserting_after(node):
                    source = graph.call_function(torch.ops.aten.sym_size.int, (node, axis))
                source.meta["val"], self._sources[expression] = extent, source


def _tensors(nodes: Sequence[fx.Node]) -> Iterator[fx.Node]:
    return (x for x in nodes if isinstance(x.meta.get("val"), torch.Tensor))
